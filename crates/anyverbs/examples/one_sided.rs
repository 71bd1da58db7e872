//! One device runs a WRITE, an atomic and a READ on another's memory. The target takes no part.
//!
//!     cargo run --example one_sided

use anyverbs::{Access, Fabric, QpOptions, QpType, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let fabric = Fabric::private()?;
    let (server, client) = (fabric.open()?, fabric.open()?);
    let (server_pd, server_cq) = (server.create_pd()?, server.create_cq(1)?);
    let (pd, cq) = (client.create_pd()?, client.create_cq(16)?);
    let server_qp =
        server_pd.create_qp(QpType::Rc, &server_cq, &server_cq, &QpOptions::default())?;
    let qp = pd.create_qp(QpType::Rc, &cq, &cq, &QpOptions::default())?;
    server_qp.connect(&qp.endpoint())?;
    qp.connect(&server_qp.endpoint())?;

    let region = server_pd.share(4096, Access::all())?;
    let (counter, text) = (region.remote(), region.remote().offset(8));

    qp.post(1, Request::write(pd.buffer_from(b"remote memory")?, text))?;
    qp.post(2, Request::fetch_add(pd.buffer(8)?, counter, 41))?;
    qp.post(3, Request::read(pd.buffer(6)?, text))?;
    let [_, _, read] = [cq.wait()?.ok()?, cq.wait()?.ok()?, cq.wait()?.ok()?];
    println!(
        "read {:?}; the counter is {}",
        str::from_utf8(&read.buffer)?,
        region.fetch_add(0, 0)?
    );

    // An out-of-bounds request fails with its cause, and still gives its buffer back.
    qp.post(4, Request::read(read.buffer, region.remote().offset(4095)))?;
    if let Some(failure) = cq.wait()?.failure {
        println!("reading past the end: {:?}, {failure}", failure.status());
    }
    Ok(())
}
