//! `--fault`: what is to go wrong.

use std::str::FromStr;
use std::time::Duration;

use anyverbs_transport::{STATUS_NAMES, Status};
use rustix::io::Errno;
use strum::VariantArray;

use crate::settings::spec;
use crate::settings::spec::{Bad, SpecError, must_be, one_of};

const MAX_DELAY: Duration = Duration::from_secs(60);

/// The calls that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs, reason = "the names are those of C")]
pub enum Verb {
    OpenDevice,
    AllocPd,
    DeallocPd,
    RegMr,
    ReregMr,
    DeregMr,
    AllocMw,
    CreateAh,
    CreateCq,
    ResizeCq,
    DestroyCq,
    ReqNotifyCq,
    PollCq,
    CreateQp,
    ModifyQp,
    QueryQp,
    DestroyQp,
    CreateSrq,
    ModifySrq,
    DestroySrq,
    PostSend,
    PostRecv,
    PostSrqRecv,
    AttachMcast,
    RdmaBindAddr,
    RdmaResolveAddr,
    RdmaResolveRoute,
    RdmaListen,
    RdmaConnect,
    RdmaAccept,
    RdmaDisconnect,
}

const ERRNOS: [(&str, Errno); 16] = [
    ("EPERM", Errno::PERM),
    ("ENOENT", Errno::NOENT),
    ("EINTR", Errno::INTR),
    ("EIO", Errno::IO),
    ("EAGAIN", Errno::AGAIN),
    ("ENOMEM", Errno::NOMEM),
    ("EACCES", Errno::ACCESS),
    ("EFAULT", Errno::FAULT),
    ("EBUSY", Errno::BUSY),
    ("ENODEV", Errno::NODEV),
    ("EINVAL", Errno::INVAL),
    ("ENOSPC", Errno::NOSPC),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EADDRINUSE", Errno::ADDRINUSE),
    ("ENETUNREACH", Errno::NETUNREACH),
    ("ETIMEDOUT", Errno::TIMEDOUT),
];

/// What happens to the packets that a process sends. The first four are probabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names are those of `--fault`")]
pub struct Impairment {
    pub drop: f64,
    pub corrupt: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub delay: Duration,
    /// In bytes per second.
    pub rate: Option<u64>,
}

/// A fault specification. The default has no fault.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults {
    pub(crate) packets: Impairment,
    /// Which call of which verb fails, and with which errno. Without one it panics.
    pub(crate) calls: Vec<(Verb, u64, Option<i32>)>,
    /// Which request fails, and with which status.
    pub(crate) requests: Vec<(u64, Status)>,
}

type Reader = for<'a> fn(&mut Faults, &'a str) -> Result<(), Bad<'a>>;

const READERS: [(&str, Reader); 8] = [
    ("drop", |to, word| share(word).map(|it| to.packets.drop = it)),
    ("corrupt", |to, word| share(word).map(|it| to.packets.corrupt = it)),
    ("duplicate", |to, word| share(word).map(|it| to.packets.duplicate = it)),
    ("reorder", |to, word| share(word).map(|it| to.packets.reorder = it)),
    ("delay", |to, word| delay(word).map(|it| to.packets.delay = it)),
    ("rate", |to, word| rate(word).map(|it| to.packets.rate = Some(it))),
    ("fail", |to, word| call(word).map(|it| to.calls.push(it))),
    ("complete", |to, word| request(word).map(|it| to.requests.push(it))),
];

impl FromStr for Faults {
    type Err = SpecError;

    fn from_str(list: &str) -> Result<Self, SpecError> {
        let mut faults = Self::default();
        spec::read("--fault", list, |name, word| {
            one_of(name, "a fault", READERS.into_iter())?(&mut faults, word)
        })?;
        Ok(faults)
    }
}

fn share(word: &str) -> Result<f64, Bad<'_>> {
    let percent = word.strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    must_be(word, "a share from 0% to 100%", percent.map(|percent| percent / 100.0))
}

fn delay(word: &str) -> Result<Duration, Bad<'_>> {
    let time = humantime::parse_duration(word).ok().filter(|&time| time <= MAX_DELAY);
    must_be(word, "a time of up to 60s, such as 200us or 5ms", time)
}

fn rate(word: &str) -> Result<u64, Bad<'_>> {
    let amount = word.strip_suffix("/s").unwrap_or(word);
    let (size, bits) = match amount.strip_suffix("bit") {
        Some(size) => (Some(size), 1),
        None => (amount.strip_suffix('B'), 8),
    };
    let bytes =
        size.and_then(|size| spec::size(size, parse_size::Config::new())?.checked_mul(bits));
    must_be(word, "a rate, such as 100Mbit or 10MB", bytes.map(|it| it / 8).filter(|&it| it > 0))
}

fn fields<'a, const N: usize>(word: &'a str, form: &str) -> Result<[&'a str; N], Bad<'a>> {
    must_be(word, form, word.split(':').collect::<Vec<_>>().try_into().ok())
}

fn nth(word: &str) -> Result<u64, Bad<'_>> {
    must_be(word, "a count from 1 up", word.parse().ok().filter(|&count| count > 0))
}

fn call(word: &str) -> Result<(Verb, u64, Option<i32>), Bad<'_>> {
    let [verb, count, errno] = fields(word, "of the form VERB:N:ERRNO")?;
    let verbs = Verb::VARIANTS.iter().map(|&verb| (verb.into(), verb));
    let verb = one_of(verb.strip_prefix("ibv_").unwrap_or(verb), "a verb that can fail", verbs)?;
    let named =
        || one_of(errno, "an errno or its number", ERRNOS.into_iter()).map(Errno::raw_os_error);
    let number = || errno.parse().ok().filter(|it| (1..4096).contains(it)).map_or_else(named, Ok);
    Ok((verb, nth(count)?, (errno != "panic").then(number).transpose()?))
}

fn request(word: &str) -> Result<(u64, Status), Bad<'_>> {
    let [count, status] = fields(word, "of the form N:STATUS")?;
    let statuses = STATUS_NAMES.into_iter().map(|(status, name)| (name, status));
    Ok((
        nth(count)?,
        one_of(status.strip_prefix("IBV_WC_").unwrap_or(status), "a status", statuses)?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_fault_is_read() {
        let list = "drop=1%, reorder=50%,duplicate=25%,corrupt=100%,delay=200us,rate=8Mbit/s,\
            fail=ibv_reg_mr:3:ENOMEM,fail=rdma_connect:1:111,complete=7:IBV_WC_REM_ACCESS_ERR,";
        let (delay, rate) = (Duration::from_micros(200), Some(1_000_000));
        let wanted = Faults {
            packets: Impairment {
                drop: 0.01,
                reorder: 0.5,
                duplicate: 0.25,
                corrupt: 1.0,
                delay,
                rate,
            },
            calls: vec![(Verb::RegMr, 3, Some(12)), (Verb::RdmaConnect, 1, Some(111))],
            requests: vec![(7, Status::RemoteAccess)],
        };
        assert_eq!(list.parse(), Ok(wanted));
    }

    #[test]
    fn the_mark_is_under_the_bad_word() {
        for (list, word) in [
            ("drop=1%,dorp=2%", "dorp"),
            ("drop=101%", "101%"),
            ("drop=NaN%", "NaN%"),
            ("drop=1", "1"),
            ("delay=1ms,drop", "drop"),
            ("delay=5", "5"),
            ("rate=0MB", "0MB"),
            ("rate=184467440737095516155B", "184467440737095516155B"),
            ("fail=reg_mr:0:EIO", "0"),
            ("fail=regmr:1:EIO", "regmr"),
            ("fail=reg_mr:1:EWHAT", "EWHAT"),
            ("complete=1:SUCCESS", "SUCCESS"),
            ("drop=\x1b[2J", "\\u{1b}[2J"),
        ] {
            let error = list.parse::<Faults>().unwrap_err().to_string();
            let [_, shown, mark] = error.lines().collect::<Vec<_>>()[..] else { panic!("{error}") };
            assert_eq!(&shown[mark.find('^').unwrap()..mark.len()], word, "{error}");
        }
    }
}
