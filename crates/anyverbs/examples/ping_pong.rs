//! Two devices send a message back and forth, and reuse their buffers.
//!
//!     cargo run --release --example ping_pong

use std::error::Error;
use std::time::Instant;

use anyverbs::{
    CompletionQueue, Device, Fabric, ProtectionDomain, QpOptions, QpType, QueuePair, Request,
};

const ROUNDS: u32 = 100_000;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

struct End {
    pd: ProtectionDomain,
    sends: CompletionQueue,
    receives: CompletionQueue,
    qp: QueuePair,
}

impl End {
    fn new(device: &Device) -> Outcome<Self> {
        let (pd, sends, receives) =
            (device.create_pd()?, device.create_cq(4)?, device.create_cq(4)?);
        let qp = pd.create_qp(QpType::Rc, &sends, &receives, &QpOptions::default())?;
        qp.post_receive(0, pd.buffer(4)?)?;
        Ok(Self { pd, sends, receives, qp })
    }

    /// Answers each number with the next one, until the last.
    fn play(&self, serve: bool) -> Outcome<()> {
        let mut spare = self.pd.buffer(4)?;
        if serve {
            self.qp.post(0, Request::send(spare))?;
            spare = self.sends.wait()?.ok()?.buffer;
        }
        for _ in 0..ROUNDS - u32::from(serve) {
            let mut message = self.receives.wait()?.ok()?.buffer;
            self.qp.post_receive(0, spare)?;
            let number = u32::from_le_bytes(message[..].try_into()?);
            message.copy_from_slice(&(number + 1).to_le_bytes());
            self.qp.post(0, Request::send(message))?;
            spare = self.sends.wait()?.ok()?.buffer;
        }
        Ok(())
    }
}

fn main() -> Outcome<()> {
    let fabric = Fabric::private()?;
    let (a, b) = (End::new(&fabric.open()?)?, End::new(&fabric.open()?)?);
    a.qp.connect(&b.qp.endpoint())?;
    b.qp.connect(&a.qp.endpoint())?;

    let start = Instant::now();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| b.play(false));
        a.play(true).and(other.join().expect("it does not panic"))
    })?;
    println!("{ROUNDS} round trips, {:.2?} each", start.elapsed() / ROUNDS);
    Ok(())
}
