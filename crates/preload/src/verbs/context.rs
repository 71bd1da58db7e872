//! The device list, and contexts.

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyverbs_device::{Config, ContextId, Device, Error, Owner, Port};
use anyverbs_sys::events::EventQueue;
use anyverbs_sys::fork::above_standard_streams;
use anyverbs_sys::once::Once;
use anyverbs_sys::symbols::is_in_library;
use anyverbs_wire::limits;

use super::events::AsyncFd;
use super::quotas::Usage;
use super::{cq, cq_ex, device_memory, domains, memory, post, qp, query, srq, xrc};
use crate::abi::*;
use crate::boundary::{Result, attempt, c_text, or_minus_one, or_null};
use crate::locks::ProcessMutex;
use crate::object::{Handle, Object};

/// An `ibv_device` with spare bytes behind it. Vendor libraries take a device to be the start of their own
/// structure, and libibverbs keeps a reference count there.
#[repr(C)]
struct Padded(ibv_device, [u64; 128]);

/// Pointers to devices, and then nulls.
type DeviceList = [*mut Padded; limits::DEVICES as usize + 1];

/// The listed devices. They are never freed, since programs keep them, so a leak checker must find
/// these pointers.
static DEVICES: Once<Vec<AtomicPtr<Padded>>> = Once::new();

pub fn is_listed_device(address: usize) -> bool {
    DEVICES.get().into_iter().flatten().any(|listed| listed.load(Relaxed).addr() == address)
}

fn devices() -> Result<&'static [AtomicPtr<Padded>]> {
    if let Some(devices) = DEVICES.get() {
        return Ok(devices);
    }
    let config = Config::from_env()?;
    anyverbs_device::report_unmatched(&config);
    let make = |index: u8| {
        let name = config.device_name(index);
        let device = ibv_device {
            _ops: [ptr::null(); 2],
            node_type: 1,
            transport_type: 0,
            name: c_text(&name),
            dev_name: c_text(&format!("uverbs{index}")),
            dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
        };
        AtomicPtr::new(Box::into_raw(Box::new(Padded(device, [0; 128]))))
    };
    Ok(DEVICES.get_or_init(|| (0..config.device_count()).map(make).collect()))
}

/// A device's position in the list, which is also its index in RDMA netlink.
fn index(device: *const ibv_device) -> Result<u8> {
    let index = devices()?.iter().position(|listed| listed.load(Relaxed).addr() == device.addr());
    Ok(index.ok_or(Error::Unknown("device"))? as u8)
}

/// The per-process part of a context: its registration with this process's device.
#[derive(Clone)]
pub struct LocalContext {
    pub device: Arc<Device>,
    pub id: ContextId,
    pub async_fd: Arc<AsyncFd>,
}

impl LocalContext {
    pub fn owner(&self, token: u64) -> Owner {
        Owner { context: self.id, token }
    }
}

pub struct ContextPrivate {
    /// The device's position in the list.
    pub position: u8,
    /// The port as it was at the start, for what never changes.
    pub port: Arc<Port>,
    /// The file behind `cmd_fd`. No command goes through it, but programs expect to find a descriptor
    /// there.
    command_file: File,
    /// A forked child that goes on using the context gets a [`LocalContext`] of its own.
    local: ProcessMutex<Option<LocalContext>>,
    pub usage: ProcessMutex<Usage>,
}

pub type Context = Object<verbs_context, ContextPrivate>;

/// A pointer that C holds: null, or to the `ibv_context` inside a [`Context`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct MaybeContext(*const ibv_context);

impl Default for MaybeContext {
    fn default() -> Self {
        Self(ptr::null())
    }
}

impl MaybeContext {
    fn handle(self) -> Handle<Context> {
        let start = self.0.addr().saturating_sub(offset_of!(verbs_context, context));
        // SAFETY: the type's contract.
        unsafe { Handle::from_token(start as u64) }
    }

    pub fn get(&self) -> Result<&Context> {
        // SAFETY: the type's contract; the reference lasts no longer than C's pointer.
        self.handle().get().map(|context| unsafe { &*ptr::from_ref(context) })
    }

    /// Refuses an object, which is a `noun`, if that was made in a context of another device.
    pub fn check_same(&self, noun: &'static str, other: Self) -> Result<()> {
        let (own, other) = (self.get()?, other.get()?);
        let name = |context: &Context| context.port.device().name.clone();
        if own.position == other.position {
            return Ok(());
        }
        Err(Error::OtherDevice(noun, name(other), name(own)))
    }

    /// The context's part in this process, which is created on first use.
    pub fn local(&self) -> Result<LocalContext> {
        let context = self.get()?;
        let mut known = context.local.lock();
        if let Some(local) = &*known {
            return Ok(local.clone());
        }
        let (device, events) =
            (crate::devices::open(context.position)?, Arc::new(EventQueue::new()?));
        let async_fd = Arc::new(AsyncFd::open(&events, context.public(|c| c.context.async_fd))?);
        let id = device.open_context(events)?;
        context.update_public(|c| c.context.async_fd = async_fd.number());
        Ok(known.insert(LocalContext { device, id, async_fd }).clone())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(
    count: Option<&mut MaybeUninit<c_int>>,
) -> Option<Box<DeviceList>> {
    let devices = attempt(devices);
    count.map(|count| count.write(devices.map_or(0, |devices| devices.len() as c_int)));
    let devices = devices.ok()?;
    let listed = |index: usize| devices.get(index).map_or(ptr::null_mut(), |it| it.load(Relaxed));
    Some(Box::new(std::array::from_fn(listed)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: Option<Box<DeviceList>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(device: *const ibv_device) -> c_int {
    attempt(|| index(device)).map_or(-1, c_int::from)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: *const ibv_device) -> u64 {
    or_null(|| Ok(crate::devices::port(&Config::from_env()?, index(device)?)?.guid().to_be()))
}

/// The installed libibverbs' private ops table, with every entry "unsupported". A verb that is newer than
/// this library runs libibverbs' code on our context, and goes through that table.
fn libibverbs_ops(device: *const ibv_device) -> *mut c_void {
    type Allocate =
        unsafe extern "C" fn(*const ibv_device, c_int, usize, *const c_void, u32) -> *mut usize;
    const WORDS: usize = 1024;
    /// The context that owns the table. It is never freed, so a leak checker must find this pointer.
    #[used]
    static OWNER: AtomicPtr<usize> = AtomicPtr::new(ptr::null_mut());
    static TABLE: Once<usize> = Once::new();
    // SAFETY: the function has had this signature since rdma-core 18. It returns zeroed memory of
    // the size asked for, with a context of unknown length at its start, whose end is found by its
    // pointer to the device.
    let table = TABLE.get_or_init(|| unsafe {
        let library =
            libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = if library.is_null() {
            library
        } else {
            libc::dlsym(library, c"_verbs_init_and_alloc_context".as_ptr())
        };
        let Some(allocate) = std::mem::transmute::<*mut c_void, Option<Allocate>>(function) else {
            return 0;
        };
        OWNER.store(allocate(device, -1, WORDS * 8, ptr::null(), 0), Relaxed);
        let Some(words) = OWNER.load(Relaxed).cast::<[usize; WORDS]>().as_ref() else { return 0 };
        let back = (offset_of!(verbs_context, context) - offset_of!(verbs_context, private)) / 8;
        words
            .iter()
            .position(|&word| word == device.addr())
            .and_then(|at| at.checked_sub(back))
            .map_or(0, |at| words[at])
    });
    ptr::with_exposed_provenance_mut(*table)
}

fn tables(device: *const ibv_device, cmd_fd: c_int, port: &Port) -> verbs_context {
    let mut ops = ibv_context_ops {
        _compat_query_device: query::ibv_query_device as Op,
        _compat_query_port: query::ibv_query_port as Op,
        alloc_mw: memory::alloc_mw as Op,
        bind_mw: post::bind_mw as Op,
        dealloc_mw: memory::dealloc_mw as Op,
        poll_cq: cq::poll_cq as Op,
        req_notify_cq: cq::req_notify_cq as Op,
        post_srq_recv: post::post_srq_recv as Op,
        post_send: post::post_send as Op,
        post_recv: post::post_recv as Op,
        ..Default::default()
    };
    super::annotated::wrap_data_path(&mut ops);
    verbs_context {
        query_port: query::query_port as Op,
        advise_mr: memory::advise_mr as Op,
        reg_dm_mr: device_memory::reg_dm_mr as Op,
        alloc_dm: device_memory::alloc_dm as Op,
        free_dm: device_memory::free_dm as Op,
        alloc_parent_domain: domains::alloc_parent_domain as Op,
        dealloc_td: domains::dealloc_td as Op,
        alloc_td: domains::alloc_td as Op,
        query_rt_values: query::query_rt_values as Op,
        create_cq_ex: cq_ex::create_cq_ex as Op,
        private: libibverbs_ops(device),
        query_device_ex: query::query_device_ex as Op,
        open_qp: xrc::open_qp as Op,
        create_qp_ex: qp::create_qp_ex as Op,
        get_srq_num: srq::get_srq_num as Op,
        create_srq_ex: srq::create_srq_ex as Op,
        open_xrcd: xrc::open_xrcd as Op,
        close_xrcd: xrc::close_xrcd as Op,
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            cmd_fd,
            async_fd: -1,
            num_comp_vectors: port.profile().num_comp_vectors as c_int,
            abi_compat: usize::MAX,
            ..Default::default()
        },
        ..Default::default()
    }
}

/// The contexts that librdmacm has opened. It never closes them, and a program cannot.
static LIBRDMACM_CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// As the last step of `exit`, lets the device close if librdmacm's contexts are its only users, so
/// that a leak checker finds nothing of it. The contexts stay valid for threads that still run.
pub fn release_librdmacm_contexts() {
    if let Ok(contexts) = LIBRDMACM_CONTEXTS.try_lock() {
        contexts.iter().for_each(|context| drop(context.local.try_take()));
    }
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn ibv_open_device(_: *const ibv_device) -> MaybeContext {
    anyverbs_sys::with_caller!(open_device)
}

extern "C" fn open_device(
    listed: *const ibv_device,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    caller: usize,
) -> MaybeContext {
    or_null(|| {
        let device = crate::devices::open(index(listed)?)?;
        crate::interfaces::add_interface(&device.port());
        let private = ContextPrivate {
            position: device.position(),
            port: device.port(),
            command_file: above_standard_streams(File::open("/dev/null")?),
            local: ProcessMutex::new(),
            usage: ProcessMutex::new(),
        };
        let public = tables(listed, private.command_file.as_raw_fd(), &private.port);
        let handle =
            Context::create_at(offset_of!(verbs_context, context), |_| Ok((public, private)))?;
        let context = MaybeContext(handle.get()?.public(|c| &raw const c.context));
        context.local().inspect_err(|_| drop(handle.destroy(|_| Ok(()))))?;
        if is_in_library(caller, "librdmacm")
            && let Ok(mut contexts) = LIBRDMACM_CONTEXTS.try_lock()
        {
            contexts.push(handle.to_arc()?);
        }
        Ok(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: MaybeContext) -> c_int {
    let close = |context: &Context| {
        if let Ok(mut contexts) = LIBRDMACM_CONTEXTS.try_lock() {
            contexts.retain(|it| !ptr::eq(&**it, context));
        }
        context.local.lock().take().map_or(Ok(()), |local| local.device.close_context(local.id))
    };
    or_minus_one(|| context.handle().destroy(close))
}

/// After a fork, registered pages stay with the parent, so it needs no preparation.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    const UNNEEDED: c_int = 2;
    UNNEEDED
}
