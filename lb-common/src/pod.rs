//! Tells aya which layouts may be copied to and from a map.

#![expect(unsafe_code, reason = "`aya::Pod` is an unsafe trait")]

use crate::{layout, net};

const fn is_plain<T: bytemuck::Pod>() {}

macro_rules! pod {
    ($($layout:ty),*) => {$(
        const _: () = is_plain::<$layout>();
        // SAFETY: the line above proves that it has no padding and no invalid bit pattern.
        unsafe impl aya::Pod for $layout {}
    )*};
}

pod!(
    layout::Backend,
    layout::Connection,
    layout::Handshake,
    layout::Interface,
    layout::Load,
    layout::Pool,
    layout::PortFilter,
    layout::Roles,
    layout::ScopedAddress,
    layout::Settings,
    layout::Totals,
    net::Address,
    net::Endpoint,
    net::Tuple
);
