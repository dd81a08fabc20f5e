//! Where each field lies in its header.

pub mod ethernet {
    use core::mem::offset_of;

    use network_types::eth::{EthHdr, EtherType};

    pub const LEN: usize = EthHdr::LEN;
    pub const DESTINATION: usize = offset_of!(EthHdr, dst_addr);
    pub const SOURCE: usize = offset_of!(EthHdr, src_addr);
    pub const TYPE: usize = offset_of!(EthHdr, ether_type);

    pub const IPV4: u16 = EtherType::Ipv4 as u16;
    pub const IPV6: u16 = EtherType::Ipv6 as u16;
}

pub mod ipv4 {
    use core::mem::offset_of;

    use network_types::ip::Ipv4Hdr;

    pub const LEN: usize = Ipv4Hdr::LEN;
    pub const VERSION_AND_LENGTH: usize = offset_of!(Ipv4Hdr, vihl);
    pub const TOTAL_LENGTH: usize = offset_of!(Ipv4Hdr, tot_len);
    pub const FRAGMENT: usize = offset_of!(Ipv4Hdr, frags);
    pub const TTL: usize = offset_of!(Ipv4Hdr, ttl);
    pub const PROTOCOL: usize = offset_of!(Ipv4Hdr, proto);
    pub const CHECKSUM: usize = offset_of!(Ipv4Hdr, check);
    pub const SOURCE: usize = offset_of!(Ipv4Hdr, src_addr);
    pub const DESTINATION: usize = offset_of!(Ipv4Hdr, dst_addr);

    pub const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
    pub const MORE_FRAGMENTS: u16 = 0x2000_u16.to_be();
    pub const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();
}

pub mod ipv6 {
    use core::mem::offset_of;

    use network_types::ip::{IpProto, Ipv6Hdr};

    pub const LEN: usize = Ipv6Hdr::LEN;
    pub const VERSION: usize = offset_of!(Ipv6Hdr, vcf);
    pub const PAYLOAD_LENGTH: usize = offset_of!(Ipv6Hdr, payload_len);
    pub const NEXT_HEADER: usize = offset_of!(Ipv6Hdr, next_hdr);
    pub const HOP_LIMIT: usize = offset_of!(Ipv6Hdr, hop_limit);
    pub const SOURCE: usize = offset_of!(Ipv6Hdr, src_addr);
    pub const DESTINATION: usize = offset_of!(Ipv6Hdr, dst_addr);

    pub const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
    pub const ROUTING: u8 = IpProto::Ipv6Route as u8;
    pub const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
    pub const OPTIONS: u8 = IpProto::Ipv6Opts as u8;

    /// The start that all those extension headers share.
    pub mod extension {
        pub const MIN_LEN: usize = 8;
        pub const NEXT_HEADER: usize = 0;
        /// In units of 8 bytes, not counting the first.
        pub const LENGTH: usize = 1;
        pub const FRAGMENT: usize = 2;
        pub const FRAGMENT_OFFSET: u16 = 0xfff8_u16.to_be();
    }
}

pub mod tcp {
    use core::mem::offset_of;

    use network_types::{ip::IpProto, tcp::TcpHdr};

    pub const PROTOCOL: u8 = IpProto::Tcp as u8;

    pub const LEN: usize = TcpHdr::LEN;
    pub const SOURCE: usize = offset_of!(TcpHdr, source);
    pub const DESTINATION: usize = offset_of!(TcpHdr, dest);
    pub const SEQUENCE: usize = offset_of!(TcpHdr, seq);
    pub const ACKNOWLEDGED: usize = offset_of!(TcpHdr, ack_seq);
    pub const DATA_OFFSET: usize = offset_of!(TcpHdr, _bitfield_1);
    pub const FLAGS: usize = DATA_OFFSET + 1;
    pub const CHECKSUM: usize = offset_of!(TcpHdr, check);
    /// The kind and length of the option that gives the maximum segment size.
    pub const MSS_OPTION: u16 = u16::from_ne_bytes([2, 4]);
    pub const MAX_OPTION_WORDS: usize = 10;
}

/// The error messages of ICMP and `ICMPv6`, whose headers are alike.
pub mod icmp {
    use network_types::ip::IpProto;

    pub const V4: u8 = IpProto::Icmp as u8;
    pub const V6: u8 = IpProto::Ipv6Icmp as u8;

    pub const LEN: usize = 8;
    pub const TYPE: usize = 0;
    pub const CODE: usize = 1;
    pub const CHECKSUM: usize = 2;
    pub const MTU: usize = 4;

    /// Destination unreachable, time exceeded and parameter problem.
    pub const V4_ERRORS: [u8; 3] = [3, 11, 12];
    /// The types from 1 up to this one are errors.
    pub const V6_LAST_ERROR: u8 = 4;
    /// The type and code of "fragmentation needed".
    pub const V4_TOO_BIG: [u8; 2] = [3, 4];
    pub const V6_TOO_BIG: [u8; 2] = [2, 0];
}
