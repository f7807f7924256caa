//! The packet layer alone.

use std::path::PathBuf;

use ptprof_decoder::packet::PSB;
use ptprof_decoder::{
    Ip, ItemBlock, OpenOptions, Packet, PacketError, Packets, Recording, find_psb,
};

use crate::support::{flows_for_any_cut, hex};

#[test]
fn every_packet_has_its_length_and_content() {
    let packets = [
        ("00", "PAD"),
        ("da", "TNT TNTTNT"),
        ("04", "TNT N"),
        ("02a3050100000000", "TNT.64 NNNNNTNT"),
        ("2d3412", "TIP ????????????1234"),
        ("5178563412", "TIP.PGE ????????12345678"),
        ("01", "TIP.PGD suppressed"),
        ("7d000000000080", "FUP ffff800000000000"),
        ("9d010000000080", "FUP ????800000000001"),
        ("cd0807060504030201", "TIP 0102030405060708"),
        ("fb", "CYC 31"),
        ("0f0302", "CYC 4129"),
        ("1901020304050607", "TSC 0x7060504030201"),
        ("5980", "MTC 0x80"),
        ("9905", "MODE.Exec 64 if"),
        ("9902", "MODE.Exec 32"),
        ("9922", "MODE.TSX abort"),
        ("d9c0030200", "TRIG 0x3 instructions=2 ip"),
        ("02820282028202820282028202820282", "PSB"),
        ("0223", "PSBEND"),
        ("02f3", "OVF"),
        ("0283", "TraceStop"),
        ("02032400", "CBR 36"),
        ("02733412000501", "TMA ctc=0x1234 fast=0x105"),
        ("0243010100000000", "PIP 0x1000 guest"),
        ("02c80200000000", "VMCS 0x2000"),
        ("02c3880900000000000000", "MNT 0x9"),
        ("021207000000", "PTW 0x7 size=4"),
        ("02b20700000000000001", "PTW 0x100000000000007 size=8 ip"),
        ("02e2", "EXSTOP ip"),
        ("02c22000000001000000", "MWAIT 0x20 0x1"),
        ("02220021", "PWRE state=2 sub=1"),
        ("02a21204000000", "PWRX last=1 deepest=2 wake=0x4"),
        ("026382", "BBP type=2 size=4"),
        ("0233", "BEP"),
        ("0213810e", "CFE type=1 vector=14 ip"),
        ("0253010500000000000000", "EVD type=1 0x5"),
    ];
    for (digits, text) in packets {
        let bytes = hex(digits);
        let (packet, length) =
            Packet::parse(&[&bytes[..], &[0xff; 9]].concat(), ItemBlock::Closed).unwrap();
        assert_eq!((packet.to_string().as_str(), length), (text, bytes.len()));
        for cut in 0..length {
            assert_eq!(
                Packet::parse(&bytes[..cut], ItemBlock::Closed),
                Err(PacketError::Truncated),
                "{text}"
            );
        }
    }
    for digits in
        ["05", "ad00", "9903", "9923", "0252", "028200", "02a3000000000000", &"ff".repeat(12)]
    {
        assert_eq!(
            Packet::parse(&hex(digits), ItemBlock::Closed),
            Err(PacketError::Invalid),
            "{digits}"
        );
    }
}

#[test]
fn an_item_is_a_tnt_outside_its_block() {
    let bytes = hex("0263010c010000000000000059000c020000000000000002330c");
    let texts: Vec<_> =
        Packets::at(&bytes, 0).map(|(_, packet)| packet.unwrap().to_string()).collect();
    assert_eq!(
        texts,
        ["BBP type=1 size=8", "BIP id=1 0x1", "MTC 0x0", "BIP id=1 0x2", "BEP", "TNT TN"]
    );
}

#[test]
fn compressed_addresses_keep_the_upper_bits_of_the_last() {
    let last = 0x1111_2222_3333_4444;
    assert_eq!(Ip::Low16(5).resolve(last), Some(0x1111_2222_3333_0005));
    assert_eq!(Ip::Low32(5).resolve(last), Some(0x1111_2222_0000_0005));
    assert_eq!(Ip::Low48(5).resolve(last), Some(0x1111_0000_0000_0005));
    assert_eq!(Ip::SignExtended48(5).resolve(last), Some(5));
}

#[test]
fn a_psb_is_the_end_of_its_run() {
    assert_eq!(find_psb(&[&hex("2d0282")[..], &PSB, &hex("0223")].concat()), Some(3));
    assert_eq!(find_psb(&PSB[1..]), None);
}

/// Short TNT, long TNT, TIP, TIP.PGE, TIP.PGD, FUP, PSB, MTC, CYC and PIP.
fn count_packets<'a>(streams: impl Iterator<Item = &'a [u8]>) -> [usize; 10] {
    let mut counts = [0; 10];
    for (_, packet) in streams.flat_map(Packets::from_first_psb) {
        counts[match packet.unwrap() {
            Packet::Tnt { is_long, .. } => usize::from(is_long),
            Packet::Tip(_) => 2,
            Packet::TipPge(_) => 3,
            Packet::TipPgd(_) => 4,
            Packet::Fup(_) => 5,
            Packet::Psb => 6,
            Packet::Mtc(_) => 7,
            Packet::Cyc(_) => 8,
            Packet::Pip { .. } => 9,
            _ => continue,
        }] += 1;
    }
    counts
}

/// The counts are those of libipt's `ptdump`.
#[test]
#[ignore = "needs the traces of real processors in $PTPROF_HARDWARE_SAMPLES"]
fn traces_of_real_processors_have_the_known_packets() {
    let folder = PathBuf::from(
        std::env::var_os("PTPROF_HARDWARE_SAMPLES").expect("PTPROF_HARDWARE_SAMPLES"),
    );
    for (name, expected) in [
        ("skylake-echo.perf.data", [69516, 0, 12039, 10, 10, 149, 10, 2802, 0, 441]),
        ("skylake-echo-piped.perf.data", [69470, 0, 11878, 8, 8, 144, 10, 3050, 0, 428]),
    ] {
        let recording = Recording::open(&folder.join(name), &OpenOptions::default()).unwrap();
        let buffers = recording.streams().iter().flat_map(|stream| &stream.buffers);
        assert_eq!(
            count_packets(buffers.map(|buffer| recording.bytes(buffer))),
            expected,
            "{name}"
        );
        assert_eq!(
            recording.threads().iter().map(|thread| &thread.name).collect::<Vec<_>>(),
            ["echo"]
        );
        // The code that ran is not here.
        let flow = flows_for_any_cut(&recording).remove(0);
        assert!(flow.addresses().is_empty() && flow.gaps() > 0);
    }
    for (name, expected) in [
        ("broadwell-wrapped.pt", [1, 4, 9, 6, 6, 12, 12, 0, 0, 0]),
        ("skylake-xeon-cyc.pt", [0, 0, 0, 3, 3, 1, 1, 538, 545, 0]),
        ("user-noretcomp.pt", [4285, 0, 1377, 112, 112, 74, 2, 0, 0, 0]),
    ] {
        let trace = std::fs::read(folder.join(name)).unwrap();
        assert_eq!(count_packets([&trace[..]].into_iter()), expected, "{name}");
    }
}
