//! Addresses as the wire and the maps hold them: in network byte order, one type for both families.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

/// The third word of `::ffff:a.b.c.d`.
const IPV4_MAPPED: u32 = 0xffff_u32.to_be();

/// An IPv6 address, or an IPv4 address in its mapped form, as network-order words.
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Address(pub [u32; 4]);

impl Address {
    /// Wraps an IPv4 address given as a network-order word.
    pub const fn from_ipv4(word: u32) -> Self {
        Self([0, 0, IPV4_MAPPED, word])
    }

    /// Whether the address is an IPv4 address.
    pub const fn is_ipv4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ IPV4_MAPPED) == 0
    }

    /// Whether the address is in 127.0.0.0/8, or is `::1`.
    #[inline]
    pub const fn is_loopback(&self) -> bool {
        let last = u32::from_be(self.0[3]);
        self.0[0] | self.0[1] == 0
            && ((self.0[2] == IPV4_MAPPED && last >> 24 == 127) || self.0[2] | (last ^ 1) == 0)
    }

    const fn difference(&self, other: &Self) -> u32 {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3])
    }
}

// The derived comparison becomes a byte loop in eBPF, with a branch per byte for the verifier.
impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.difference(other) == 0
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let wide = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        bytemuck::cast(wide.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
    }
}

/// A TCP port in network byte order.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Port(pub u16);

impl Port {
    /// Stands for "any port" in keys. No segment that we translate carries it.
    pub const ANY: Self = Self(0);

    /// Converts a port number from host byte order.
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    /// The port number in host byte order.
    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

/// An address and a port.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Endpoint {
    /// The IP address.
    pub address: Address,
    /// The TCP port.
    pub port: Port,
    padding: u16,
}

impl Endpoint {
    /// Joins an address and a port.
    pub const fn new(address: Address, port: Port) -> Self {
        Self { address, port, padding: 0 }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), Port::new(address.port()))
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.address.into(), endpoint.port.number())
    }
}

/// One direction of a TCP connection. Laid out like the kernel's IPv6 `bpf_sock_tuple`.
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tuple {
    /// The sender's address.
    pub source: Address,
    /// The receiver's address.
    pub destination: Address,
    /// The sender's port.
    pub source_port: Port,
    /// The receiver's port.
    pub destination_port: Port,
}

impl Tuple {
    /// The direction from `source` to `destination`.
    pub const fn new(source: &Endpoint, destination: &Endpoint) -> Self {
        Self {
            source: source.address,
            destination: destination.address,
            source_port: source.port,
            destination_port: destination.port,
        }
    }

    /// The other direction of the same connection.
    pub const fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
        }
    }

    /// The sending end.
    pub const fn sender(&self) -> Endpoint {
        Endpoint::new(self.source, self.source_port)
    }

    /// The receiving end.
    pub const fn receiver(&self) -> Endpoint {
        Endpoint::new(self.destination, self.destination_port)
    }

    /// Both ports as the first word of a TCP header.
    pub fn ports(&self) -> u32 {
        let (source, destination) =
            (u32::from(self.source_port.0), u32::from(self.destination_port.0));
        if cfg!(target_endian = "little") {
            destination << 16 | source
        } else {
            source << 16 | destination
        }
    }
}

impl PartialEq for Tuple {
    fn eq(&self, other: &Self) -> bool {
        let addresses =
            self.source.difference(&other.source) | self.destination.difference(&other.destination);
        addresses | (self.ports() ^ other.ports()) == 0
    }
}

/// An Ethernet address, in the 16-bit pieces that are aligned in a frame.
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Mac(pub [u16; 3]);

impl Mac {
    /// Stands for a neighbour that is not resolved.
    pub const UNKNOWN: Self = Self([0; 3]);
}

impl PartialEq for Mac {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) == 0
    }
}

impl From<[u8; 6]> for Mac {
    fn from(octets: [u8; 6]) -> Self {
        bytemuck::cast(octets)
    }
}

/// The next hop towards one end of a connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Hop {
    /// The interface's index; 0 where there is no route.
    pub interface: u32,
    /// The destination MAC address, or [`Mac::UNKNOWN`] to let the kernel find it.
    pub neighbour: Mac,
    /// The source MAC address, which is the interface's.
    pub own: Mac,
}

impl Hop {
    /// The hop to this host's own stack. The loopback interface has this index in every namespace.
    pub const LOOPBACK: Self = Self { interface: 1, neighbour: Mac::UNKNOWN, own: Mac::UNKNOWN };
}
