//! The structures of verbs and the connection manager, under their own names. A test checks every offset
//! against the installed header.

#![allow(non_camel_case_types)]

/// Declares C structures, and for the test a list of their layouts. A field in a union or in a
/// nested structure gives its C path after `as`.
macro_rules! c_structs {
    ($(struct $name:ident { $($field:ident: $type:ty $(as $path:literal)?),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: it holds numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$(
            (stringify!($name), size_of::<$name>(), &[
                $(([$($path,)? stringify!($field)][0], std::mem::offset_of!($name, $field))),*
            ])
        ),*];
    };
}

mod attributes;
mod context;
mod objects;
#[cfg(test)]
mod tests;
mod ucma;
mod umad;
mod work;

pub use attributes::*;
pub use context::*;
pub use objects::*;
pub use ucma::*;
pub use umad::*;
pub use work::*;

/// A function pointer in an ops table. Its signature is that of the function that is stored there.
pub type Op = *const ();
