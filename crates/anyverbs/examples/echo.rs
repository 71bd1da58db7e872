//! An echo server and its client, which find each other by address and port.
//!
//!     anyverbs run -- cargo run --example echo -- serve 0.0.0.0:7471
//!     anyverbs run -- cargo run --example echo -- call 127.0.0.1:7471 hello

use anyverbs::{Connection, Device, Listener, QpOptions, QpType, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = Device::open()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(4)?);
    let qp = pd.create_qp(QpType::Rc, &cq, &cq, &QpOptions::default())?;
    qp.post_receive(0, pd.buffer(4096)?)?;

    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            let connection =
                Listener::bind(&device, address.parse()?)?.request()?.accept(qp, b"")?;
            connection.post(0, Request::send(cq.wait()?.ok()?.buffer))?;
            connection.closed()?;
        }
        ["call", address, text] => {
            let connection = Connection::connect(qp, address.parse()?, b"")?;
            connection.post(0, Request::send(pd.buffer_from(text.as_bytes())?))?;
            let done = [cq.wait()?.ok()?, cq.wait()?.ok()?];
            done.iter()
                .filter(|done| done.is_receive)
                .for_each(|echo| println!("{}", echo.buffer.escape_ascii()));
        }
        _ => return Err("usage: echo serve ADDRESS | echo call ADDRESS TEXT".into()),
    }
    Ok(())
}
