//! The one target of `cargo fuzz`. `PARSER` names the parser, and `CORPUS` the folder for its samples.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use anyverbs_fuzz::Parser;

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    Parser::named(&env::var("PARSER").expect("PARSER is set")).expect("there is such a parser")
});

fn write_samples() {
    let corpus = PathBuf::from(env::var_os("CORPUS").expect("CORPUS is set"));
    for (number, sample) in (PARSER.samples)().iter().enumerate() {
        fs::write(corpus.join(format!("sample-{number}")), sample).expect("CORPUS is writable");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |bytes: &[u8]| {
    (PARSER.accepts)(bytes);
});
