//! The data behind RDMA netlink: the devices, and the resources that the fabric's processes have on them.

use std::time::Duration;

use anyverbs_control::admin::{AdminCommand, Reply};
use anyverbs_control::{ConnectError, Identity};
use anyverbs_device::{Config, Error, logging};
use anyverbs_mad::subnet::{PortView, physical, state};
use anyverbs_netlink::{CharDevice, Context, Core, Device, Interface, Port, Refusal, SubnetPort};

use crate::files::{DeviceNode, roce_hardware_counters};
use crate::verbs::CAPABILITIES;

/// A process that takes longer to list its objects has been stopped.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The fabric that this process's environment names.
pub struct Fabric;

fn failed(error: impl Into<Error>) -> Refusal {
    let error = error.into();
    Refusal::Failed(error.errno(), error.to_string())
}

fn configured() -> Result<(Config, anyverbs_device::Port), Refusal> {
    let config = Config::from_env().map_err(failed)?;
    anyverbs_device::Port::new(&config).map(|port| (config, port)).map_err(failed)
}

fn in_subnet(view: &PortView) -> Port {
    let &PortView { capabilities, prefix, lid, sm_lid, lmc, .. } = view;
    let subnet = Some(SubnetPort { capabilities, prefix, lid, sm_lid, lmc });
    Port { state: view.state, physical_state: view.physical, subnet, interface: None }
}

impl Core for Fabric {
    fn devices(&self) -> Result<Vec<Device>, Refusal> {
        let (config, port) = configured()?;
        let interface = port.gids().first();
        let roce = Port {
            state: state::ACTIVE,
            physical_state: physical::LINK_UP,
            subnet: None,
            interface: interface
                .map(|it| Interface { index: it.index, name: it.interface.clone() }),
        };
        let adapter = port.adapter();
        let describe = |(index, name)| Device {
            name,
            capabilities: CAPABILITIES.into(),
            firmware: env!("CARGO_PKG_VERSION").into(),
            guid: port.guid_of(index),
            system_guid: adapter.map_or(port.guid_of(index), |it| it.system_guid),
            ports: adapter
                .map_or(vec![roce.clone()], |it| it.ports.iter().map(in_subnet).collect()),
            data_port: adapter.map_or(1, |it| it.data_port as u32 + 1),
        };
        Ok((0..).zip(config.device_names()).map(describe).collect())
    }

    fn contexts(&self, device: u32) -> Result<Vec<(Option<u32>, Context)>, Refusal> {
        let daemon = match Config::from_env().map_err(failed)?.fabric.connect(None) {
            Err(ConnectError::NotRunning(_)) => return Ok(Vec::new()),
            connected => connected.map_err(failed)?.0,
        };
        let (members, _) = daemon.list_members().map_err(failed)?;
        let slots: Vec<_> = members.iter().map(|(slot, _)| *slot).collect();
        let replies =
            daemon.send_admin_command(&slots, AdminCommand::Inventory, TIMEOUT).map_err(failed)?;
        let (mut all, viewer) = (Vec::new(), Identity::current());
        let (remaining, _) = daemon.list_members().map_err(failed)?;
        for ((slot, identity), reply) in members.iter().zip(replies) {
            let pid = identity.pid_for(&viewer);
            if let Some(Reply::Inventory(contexts)) = reply {
                all.extend(
                    contexts.into_iter().filter(|it| it.device == device).map(|it| (pid, it)),
                );
            } else if remaining.iter().any(|(other, _)| other == slot) {
                let process = pid.map_or("in another pid namespace".into(), |pid| pid.to_string());
                logging::warn(format_args!(
                    "process {process} does not answer, so its objects are not listed; it may be stopped"
                ));
            }
        }
        Ok(all)
    }

    fn hardware_counters(&self, _: u32, _: u32) -> Result<Vec<(&str, u64)>, Refusal> {
        match configured()? {
            (_, port) if port.is_infiniband() => Ok(Vec::new()),
            (config, _) => Ok(roce_hardware_counters(&config)),
        }
    }

    fn char_device(&self, client: &str, device: Option<u32>, port: u32) -> Option<CharDevice> {
        // `rdma_cm` is left to sysfs. Given its number, librdmacm would take any failure to open it
        // for udev's delay, wait five seconds and lose the errno.
        let node = match (client, device) {
            ("uverbs", Some(index)) => DeviceNode::Uverbs(index as u8),
            ("umad" | "issm", Some(index)) => {
                let mut nodes =
                    DeviceNode::of_ports(&configured().ok()?.1, index as u8).into_iter();
                nodes
                    .find(|&(node, on)| u32::from(on) == port && node.name().starts_with(client))?
                    .0
            }
            _ => return None,
        };
        let (number, abi_version) = (node.number().into(), node.abi_version().into());
        Some(CharDevice { name: node.name(), number, abi_version })
    }
}
