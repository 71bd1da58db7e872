//! One end of a measurement, for `cargo xtask bench`, which takes the figure that the caller prints.
//!
//!     streams serve|call HOST:PORT latency|bandwidth|memory SIZE COUNT

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use anyverbs_messenger::{Messenger, Options, Stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [role, address, quantity, size, count] = &arguments[..] else {
        bail!("run this through `cargo xtask bench messenger`");
    };
    let (serves, mut message, count) = (role == "serve", vec![1; size.parse()?], count.parse()?);
    let max = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max })?;

    let messenger = Messenger::new(&anyverbs::Device::open()?, &Options::default())?;
    let listener = serves.then(|| messenger.listen(address)).transpose()?;
    let open = || listener.as_ref().map_or_else(|| messenger.connect(address), |it| it.accept());
    let figure = match quantity.as_str() {
        "latency" => latency(open()?, serves, &mut message, count)?,
        "bandwidth" => bandwidth(open()?, serves, &mut message, count)?,
        "memory" => {
            let mut control = open()?;
            // So that no later handshake overtakes this one.
            barrier(&mut control)?;
            let mut streams = (0..count).map(|_| open()).collect::<io::Result<Vec<_>>>()?;
            fill(&messenger, &mut streams, &message)?;
            // Neither end may close its streams before both have filled theirs.
            barrier(&mut control)?;
            let bytes = resident_bytes()?;
            // Wait until the peer has our barrier byte. The close fails if the peer has left first.
            let _ = control.close();
            bytes
        }
        _ => bail!("there is no quantity {quantity}"),
    };
    println!("{figure}");
    Ok(())
}

fn barrier(stream: &mut Stream) -> io::Result<()> {
    stream.write_all(&[0]).and_then(|()| stream.read_exact(&mut [0]))
}

/// The median of half a round trip, in seconds.
fn latency(mut stream: Stream, serves: bool, message: &mut [u8], count: usize) -> Result<f64> {
    let (mut times, mut last) = (Vec::with_capacity(count), Instant::now());
    for _ in 0..count {
        if serves {
            stream.read_exact(message).and_then(|()| stream.write_all(message))?;
        } else {
            stream.write_all(message).and_then(|()| stream.read_exact(message))?;
            let now = Instant::now();
            times.push(now - std::mem::replace(&mut last, now));
        }
    }
    times.sort();
    Ok(times.get(count / 2).map_or(0.0, |time| time.as_secs_f64() / 2.0))
}

/// Bytes per second, up to the moment at which the reader has them all.
fn bandwidth(mut stream: Stream, serves: bool, message: &mut [u8], count: usize) -> Result<f64> {
    let start = Instant::now();
    if serves {
        (0..count).try_for_each(|_| stream.read_exact(message))?;
    } else {
        (0..count).try_for_each(|_| stream.write_all(message))?;
        ensure!(stream.read(&mut [0])? == 0, "the reader has written");
    }
    Ok((message.len() * count) as f64 / start.elapsed().as_secs_f64())
}

/// The worst case for memory: both ends write on every stream until none takes more, and nobody reads.
fn fill(messenger: &Messenger, streams: &mut [Stream], message: &[u8]) -> Result<()> {
    let mut before = None;
    loop {
        for stream in &mut *streams {
            stream.set_nonblocking(true);
            let error = std::iter::repeat_with(|| stream.write(message)).find_map(Result::err);
            error.filter(|error| error.kind() != ErrorKind::WouldBlock).map_or(Ok(()), Err)?;
        }
        thread::sleep(Duration::from_millis(100));
        let counters = messenger.counters();
        let moved = Some(counters["tx_chunks"] + counters["rx_chunks"]);
        if std::mem::replace(&mut before, moved) == moved {
            return Ok(());
        }
    }
}

/// The anonymous and shared memory that the whole process keeps resident.
fn resident_bytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let bytes = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<f64>().ok());
        kibibytes.map(|count| count * 1024.0).context(name)
    };
    Ok(bytes("RssAnon:")? + bytes("RssShmem:")?)
}
