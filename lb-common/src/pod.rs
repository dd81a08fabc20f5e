//! Tells aya which layouts may be copied to and from a map.

use crate::{layout, net};

pub(crate) const fn assert_pod<T: bytemuck::Pod>() {}

macro_rules! pod {
    ($($layout:ty),*) => {$(
        const _: () = $crate::pod::assert_pod::<$layout>();
        #[expect(unsafe_code, reason = "`aya::Pod` is an unsafe trait")]
        // SAFETY: the assertion proves that the type has no padding and no invalid bit pattern.
        unsafe impl aya::Pod for $layout {}
    )*};
}
pub(crate) use pod;

pod!(
    layout::Backend,
    layout::ConntrackEntry,
    layout::DirectPort,
    layout::DirectRoute,
    layout::DirectRouteKey,
    layout::ExtraSettings,
    layout::GlobalSettings,
    layout::IndexValue,
    layout::InterfaceInfo,
    layout::Load,
    layout::Pool,
    layout::PortFilter,
    layout::RoleFlags,
    layout::Route,
    layout::RouteKey,
    layout::SavedSyn,
    layout::ScopedAddress,
    layout::Totals,
    net::Address,
    net::Endpoint,
    net::Tuple
);
