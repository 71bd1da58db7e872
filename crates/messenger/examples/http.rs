//! hyper's HTTP/1 client and server, which know nothing of RDMA, on a stream.
//!
//!     cargo run -p anyverbs-messenger --features tokio --example http

use anyhow::Result;
use anyverbs::Fabric;
use anyverbs_messenger::{Listener, Messenger, Options};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.collect().await?.to_bytes();
    Ok(Response::new(body.to_ascii_uppercase().into()))
}

async fn serve(listener: Listener) -> Result<()> {
    let stream = TokioIo::new(listener.accept_async().await?);
    Ok(server::conn::http1::Builder::new().serve_connection(stream, service_fn(shout)).await?)
}

async fn post(text: String) -> Result<Bytes> {
    let fabric = Fabric::private()?;
    let listener = Messenger::new(&fabric.open()?, &Options::default())?.listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    let server = tokio::spawn(serve(listener));

    let messenger = Messenger::new(&fabric.open()?, &Options::default())?;
    let stream = TokioIo::new(messenger.connect_async(address).await?);
    let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let response = sender.send_request(Request::post("/").body(Full::<Bytes>::from(text))?).await?;
    let body = response.collect().await?.to_bytes();

    drop(sender);
    server.await??;
    Ok(body)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("{:?}", post("hello over rdma".into()).await?);
    Ok(())
}

#[tokio::test]
async fn a_large_body_comes_back_in_capitals() -> Result<()> {
    assert!(post("abc".repeat(1 << 20)).await? == "ABC".repeat(1 << 20));
    Ok(())
}
