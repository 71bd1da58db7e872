//! Bringing an open device up to date with its port, and raising the events that a change calls for.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyverbs_control::NetAddress;
use anyverbs_control::devices::InterfaceState;
use anyverbs_mad::subnet::PortEvent;

use crate::engine::endpoints::FIRST;
use crate::engine::endpoints::all::AllEndpoints;
use crate::error::Error;
use crate::shell::port::Port;
use crate::shell::shared::Shared;

/// The daemon has sent the interface's new state, with a socket for each of the `positions` that has a new
/// address.
pub(super) fn follow_interface(
    shared: &Shared,
    interface: InterfaceState,
    positions: Vec<u8>,
    sockets: Vec<OwnedFd>,
) -> Result<(), Error> {
    let (addresses, mut sockets) = (interface.net_addresses(), sockets.into_iter());
    let port = (*shared.port()).clone().with_interface(interface);
    shared.endpoints().call_all(|all| {
        for position in positions {
            let Some(&address) = addresses.get(usize::from(position)) else { continue };
            // A process that has no descriptor left gets a message without its sockets.
            let socket = sockets.next().ok_or(rustix::io::Errno::MFILE.into());
            if let Err(error) =
                socket.and_then(|it| all.get(FIRST).set_address(position, address, it))
            {
                let NetAddress { ip, .. } = address;
                shared
                    .signals()
                    .log()
                    .report(format_args!("the new address {ip} cannot be used: {error}"));
            }
        }
        replace(shared, all, port);
        Ok(())
    })
}

/// Makes `new` the device's port. A program that has an event finds the port changed already.
pub(super) fn replace(shared: &Shared, all: &mut AllEndpoints<'_>, new: Port) {
    let (old, new) = (shared.port(), Arc::new(new));
    shared.set_port(new.clone());
    for endpoint in all.iter_mut() {
        endpoint.set_port_down(new.why_down());
        endpoint.set_mtu(new.mtu());
    }
    let state = match (old.why_down(), new.why_down()) {
        (None, Some(_)) => Some(PortEvent::Down),
        (Some(_), None) => Some(PortEvent::Active),
        _ => None,
    };
    let gids = old.gids().ne(new.gids()).then_some(PortEvent::Gid);
    for &number in new.adapter().map_or(&[1][..], |it| &it.data_ports) {
        state.into_iter().chain(gids).for_each(|it| all.get(FIRST).on_port_event(number, it));
    }
}
