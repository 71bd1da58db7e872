//! Every parser, on seeded mutations of input that it accepts. Mutations reach more code than random bytes.

use anyverbs_fuzz::Parser;
use fastrand::Rng;

/// Changes, drops or repeats a few bytes.
fn mutate(rng: &mut Rng, sample: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..bytes.len().max(1));
        let end = bytes.len().min(at + rng.usize(1..12));
        let put = match rng.u8(..8) {
            0 => Vec::new(),
            1 => bytes[at..end].repeat(rng.usize(2..6)),
            2 => vec![[0, 0xFF, b'9'][rng.usize(..3)]; end - at],
            kind => {
                let byte = [rng.u8(..), rng.u8(..8), sample[rng.usize(..sample.len())]];
                if let Some(it) = bytes.get_mut(at) {
                    *it = byte[usize::from(kind % 3)];
                }
                continue;
            }
        };
        bytes.splice(at..end, put);
    }
    bytes
}

/// Feeds a parser mutated samples. It must accept some and refuse some, or the test proves little.
fn survives(name: &str, cases: u64) {
    struct PrintOnPanic<'a>(&'a [u8]);
    impl Drop for PrintOnPanic<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the input was \"{}\"", self.0.escape_ascii());
            }
        }
    }
    let mut rng =
        Rng::with_seed(std::env::var("PROPTEST_RNG_SEED").map_or(1, |it| it.parse().unwrap()));
    let Parser { samples, accepts, .. } = Parser::named(name).unwrap();
    let samples = samples();
    assert!(samples.iter().all(|sample| accepts(sample)), "a sound sample is refused");
    let mut taken = 0;
    for case in 0..cases {
        let bytes = mutate(&mut rng, &samples[case as usize % samples.len()]);
        taken += u64::from(accepts(PrintOnPanic(&bytes).0));
    }
    assert!((1..cases).contains(&taken), "{taken} of {cases} are accepted");
}

macro_rules! parsers {
    ($($name:ident: $cases:literal,)*) => {$(
        #[test]
        fn $name() {
            survives(stringify!($name), $cases);
        }
    )*};
}

parsers! {
    packets: 20_000,
    mads: 5000,
    rds: 20_000,
    ring: 3000,
    daemon: 2000,
    record: 20_000,
    topology: 2000,
    specs: 30_000,
}
