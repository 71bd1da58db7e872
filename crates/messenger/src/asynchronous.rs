//! The tokio interface. The dispatcher wakes tasks itself, so they need no reactor.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::dispatcher::{Dispatcher, Interest, Source};
use crate::{Listener, Messenger, Stream};

impl Messenger {
    /// [`connect`](Self::connect), on tokio.
    pub async fn connect_async(&self, address: SocketAddr) -> io::Result<Stream> {
        let messenger = self.clone();
        tokio::task::spawn_blocking(move || messenger.connect(address)).await?
    }
}

impl Listener {
    /// [`accept`](Self::accept), on tokio.
    pub async fn accept_async(&self) -> io::Result<Stream> {
        poll_fn(|context| self.take(Some(context.waker()))).await
    }
}

impl Stream {
    /// [`close`](Self::close), on tokio.
    pub async fn close_async(self) -> io::Result<()> {
        poll_fn(|context| self.poll(context, Interest::Close, |it| it.close(self.key))).await
    }

    fn poll<T>(
        &self,
        context: &mut Context<'_>,
        interest: Interest,
        call: impl FnMut(&mut Dispatcher) -> Poll<T>,
    ) -> Poll<T> {
        // A stream that is always ready must not keep other tasks off the thread.
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        let outcome =
            ready!(self.driver().attempt_or_wake((self.key, interest), context.waker(), call));
        budget.made_progress();
        Poll::Ready(outcome)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = |dispatcher: &mut Dispatcher| {
            // Initialize only as much as is needed, so that a large buffer is not zeroed for a short message.
            let room = buffer.remaining().min(dispatcher.unread(self.key).max(1));
            dispatcher.read(self.key, buffer.initialize_unfilled_to(room))
        };
        let count = ready!(self.poll(context, Interest::Read, read))?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        from: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, Interest::Write, |dispatcher| {
            dispatcher.write(self.key, Source::Copied(from))
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Stream::shutdown(&self);
        Poll::Ready(Ok(()))
    }
}
