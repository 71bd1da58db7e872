//! Every parser of untrusted input, with the state behind it and the rules that it must keep.
//!
//! The seeded tests and `cargo xtask fuzz` run the same harnesses. A broken rule is a panic.

#![forbid(unsafe_code)]

mod daemon;
mod mads;
mod packets;
mod rds;
mod ring;
mod text;

/// One parser in its harness.
pub struct Parser {
    /// The parser's name on the command line of `cargo xtask fuzz`.
    pub name: &'static str,
    /// Inputs that the parser accepts.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Feeds the parser an input, and returns whether it accepted all of it.
    pub accepts: fn(&[u8]) -> bool,
}

const PARSERS: [Parser; 8] = [
    Parser { name: "packets", samples: packets::samples, accepts: packets::accepts },
    Parser { name: "mads", samples: mads::samples, accepts: mads::accepts },
    Parser { name: "rds", samples: rds::samples, accepts: rds::accepts },
    Parser { name: "ring", samples: ring::samples, accepts: ring::accepts },
    Parser { name: "daemon", samples: daemon::samples, accepts: daemon::accepts },
    Parser { name: "record", samples: text::records, accepts: text::is_record },
    Parser { name: "topology", samples: text::topologies, accepts: text::is_topology },
    Parser { name: "specs", samples: text::specs, accepts: text::is_spec },
];

impl Parser {
    /// The parser of this name.
    pub fn named(name: &str) -> Option<&'static Self> {
        PARSERS.iter().find(|parser| parser.name == name)
    }
}

/// Splits an input into messages, each prefixed by a length byte.
fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&length, rest) = bytes.split_first()?;
        let message;
        (message, bytes) = rest.split_at(rest.len().min(length.into()));
        Some(message)
    })
}

/// The input that [`split`] cuts into these messages.
fn join(messages: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let framed = |message: &[u8]| [&[message.len().try_into().unwrap()], message].concat();
    messages.into_iter().flat_map(|message| framed(message.as_ref())).collect()
}
