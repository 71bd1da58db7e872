//! A line for each connection that the connection manager could not make or keep.

use anyverbs_control::cm::{Event, News, View};
use anyverbs_mad::{EventKind, Failure, RejectReason};

use crate::voice;

pub(crate) fn explain_event(event: &Event, view: &View) {
    const NOBODY: &str =
        "nothing listens on that port; start the server first (`anyverbs wait PORT` waits for it)";
    let (News::Cm(kind), Some(peer), true) = (&event.news, view.info.dest, voice::explains())
    else {
        return;
    };
    let cause = match *kind {
        EventKind::Rejected { reason, .. } => match reason {
            RejectReason::NO_LISTENER => NOBODY.into(),
            RejectReason::APPLICATION => "the program there has rejected it, or has ended".into(),
            RejectReason::BAD_TRANSPORT => "the listener is for another type of QP".into(),
            RejectReason::TIMEOUT => "the peer has given up".into(),
            RejectReason(code) => format!("the peer has rejected it with reason {code}"),
        },
        EventKind::DatagramRefused { status: 1, .. } => NOBODY.into(),
        EventKind::DatagramRefused { status, .. } => {
            format!("the peer has refused it with status {status}")
        }
        EventKind::Unreachable(failure) | EventKind::Disconnected(Some(failure)) => {
            let how =
                if failure == Failure::NoRoute { "cannot be reached" } else { "does not answer" };
            format!("the host {how}; try `anyverbs ping {}`", peer.ip())
        }
        _ => return,
    };
    voice::say(format_args!("the connection with {peer} failed: {cause}"));
}
