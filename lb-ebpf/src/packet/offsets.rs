//! Where each field lies in its header.

pub(super) mod ethernet {
    use core::mem::offset_of;

    use network_types::eth::{EthHdr, EtherType};

    pub(crate) const LEN: usize = EthHdr::LEN;
    pub(crate) const DESTINATION: usize = offset_of!(EthHdr, dst_addr);
    pub(crate) const SOURCE: usize = offset_of!(EthHdr, src_addr);
    pub(crate) const TYPE: usize = offset_of!(EthHdr, ether_type);

    pub(crate) const IPV4: u16 = EtherType::Ipv4 as u16;
    pub(crate) const IPV6: u16 = EtherType::Ipv6 as u16;
}

pub(super) mod ipv4 {
    use core::mem::offset_of;

    use network_types::ip::Ipv4Hdr;

    pub(crate) const LEN: usize = Ipv4Hdr::LEN;
    pub(crate) const VERSION_AND_LENGTH: usize = offset_of!(Ipv4Hdr, vihl);
    pub(crate) const TOTAL_LENGTH: usize = offset_of!(Ipv4Hdr, tot_len);
    pub(crate) const FRAGMENT: usize = offset_of!(Ipv4Hdr, frags);
    pub(crate) const TTL: usize = offset_of!(Ipv4Hdr, ttl);
    pub(crate) const PROTOCOL: usize = offset_of!(Ipv4Hdr, proto);
    pub(crate) const CHECKSUM: usize = offset_of!(Ipv4Hdr, check);
    pub(crate) const SOURCE: usize = offset_of!(Ipv4Hdr, src_addr);
    pub(crate) const DESTINATION: usize = offset_of!(Ipv4Hdr, dst_addr);

    /// The first byte of a header without options.
    pub(crate) const NO_OPTIONS: u8 = 0x45;
    pub(crate) const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
    pub(crate) const MORE_FRAGMENTS: u16 = 0x2000_u16.to_be();
    pub(crate) const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();
}

pub(super) mod ipv6 {
    use core::mem::offset_of;

    use network_types::ip::{IpProto, Ipv6Hdr};

    pub(crate) const LEN: usize = Ipv6Hdr::LEN;
    pub(crate) const VERSION: usize = offset_of!(Ipv6Hdr, vcf);
    pub(crate) const PAYLOAD_LENGTH: usize = offset_of!(Ipv6Hdr, payload_len);
    pub(crate) const NEXT_HEADER: usize = offset_of!(Ipv6Hdr, next_hdr);
    pub(crate) const HOP_LIMIT: usize = offset_of!(Ipv6Hdr, hop_limit);
    pub(crate) const SOURCE: usize = offset_of!(Ipv6Hdr, src_addr);
    pub(crate) const DESTINATION: usize = offset_of!(Ipv6Hdr, dst_addr);

    pub(crate) const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
    pub(crate) const ROUTING: u8 = IpProto::Ipv6Route as u8;
    pub(crate) const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
    pub(crate) const OPTIONS: u8 = IpProto::Ipv6Opts as u8;

    /// The fields with which each of those extension headers starts.
    pub(crate) mod extension {
        pub(crate) const MIN_LEN: usize = 8;
        pub(crate) const NEXT_HEADER: usize = 0;
        /// The header's length, in units of 8 bytes, not counting the first.
        pub(crate) const LENGTH: usize = 1;
        pub(crate) const FRAGMENT: usize = 2;
        pub(crate) const FRAGMENT_OFFSET: u16 = 0xfff8_u16.to_be();
    }
}

pub(super) mod tcp {
    use core::mem::offset_of;

    use network_types::{ip::IpProto, tcp::TcpHdr};

    pub(crate) const PROTOCOL: u8 = IpProto::Tcp as u8;

    pub(crate) const LEN: usize = TcpHdr::LEN;
    pub(crate) const SOURCE: usize = offset_of!(TcpHdr, source);
    pub(crate) const DESTINATION: usize = offset_of!(TcpHdr, dest);
    pub(crate) const SEQUENCE: usize = offset_of!(TcpHdr, seq);
    pub(crate) const ACK_NUMBER: usize = offset_of!(TcpHdr, ack_seq);
    pub(crate) const DATA_OFFSET: usize = offset_of!(TcpHdr, _bitfield_1);
    pub(crate) const FLAGS: usize = DATA_OFFSET + 1;
    pub(crate) const CHECKSUM: usize = offset_of!(TcpHdr, check);
    /// The kind and length of the option that gives the maximum segment size.
    pub(crate) const MSS_OPTION: u16 = u16::from_ne_bytes([2, 4]);
    pub(crate) const MAX_OPTION_WORDS: usize = 10;
}

/// The error messages of ICMP and `ICMPv6`, whose headers are alike.
pub(super) mod icmp {
    use core::mem::offset_of;

    use network_types::{
        icmp::{Icmpv4Hdr, Icmpv4Type, Icmpv6Type},
        ip::IpProto,
    };

    pub(crate) const V4: u8 = IpProto::Icmp as u8;
    pub(crate) const V6: u8 = IpProto::Ipv6Icmp as u8;

    pub(crate) const LEN: usize = Icmpv4Hdr::LEN;
    pub(crate) const TYPE: usize = offset_of!(Icmpv4Hdr, type_);
    pub(crate) const CODE: usize = offset_of!(Icmpv4Hdr, code);
    pub(crate) const CHECKSUM: usize = offset_of!(Icmpv4Hdr, check);
    pub(crate) const MTU: usize = offset_of!(Icmpv4Hdr, data);

    /// The ICMP types that are errors: destination unreachable, time exceeded and parameter problem.
    pub(crate) const V4_ERRORS: [u8; 3] =
        [Icmpv4Type::DestinationUnreachable as u8, 11, Icmpv4Type::ParameterProblem as u8];
    /// The `ICMPv6` types from 1 up to this one are errors.
    pub(crate) const V6_LAST_ERROR: u8 = Icmpv6Type::ParameterProblem as u8;
    /// The type and code of "fragmentation needed".
    pub(crate) const V4_TOO_BIG: [u8; 2] = [Icmpv4Type::DestinationUnreachable as u8, 4];
    /// The type and code of "packet too big".
    pub(crate) const V6_TOO_BIG: [u8; 2] = [Icmpv6Type::PacketTooBig as u8, 0];
}
