//! Both ways of filling a queue, against the plain parser of packets.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::SpaceId;
use crate::flow::graph::View;

/// Mostly common packets. The rest are any bytes.
fn packets() -> impl Strategy<Value = Vec<u8>> {
    let with = |first: u8, length: usize| {
        prop::collection::vec(any::<u8>(), length)
            .prop_map(move |rest| [vec![first], rest].concat())
    };
    let packet = prop_oneof![
        200 => (2..128_u8).prop_map(|bits| vec![bits << 1]),
        20 => Just(vec![0]),
        60 => with(0x2D, 2),
        20 => with(0x4D, 4),
        10 => with(0x6D, 6),
        10 => with(0x8D, 6),
        1 => with(0xCD, 8),
        20 => with(0x59, 1),
        2 => any::<u8>().prop_map(|cycles| vec![cycles << 3 | 3]),
        2 => any::<[u8; 2]>().prop_map(|[low, high]| vec![low | 7, high << 1]),
        1 => any::<u8>().prop_map(|byte| vec![byte]),
    ];
    prop::collection::vec(packet, 0..600).prop_map(|packets| packets.concat())
}

/// Stands in for the timer: some packets move the time, some do not, and a few must wait.
fn verdict(packet: &Packet) -> Timing {
    match *packet {
        Packet::Mtc(0) => Timing::Stop,
        Packet::Mtc(1..30) => Timing::Skip,
        _ => Timing::Tick,
    }
}

/// The inputs and timing packets in `bytes`, and the last address.
fn parse(mut bytes: &[u8], has_time: bool) -> (Vec<Input>, Vec<Packet>, u64) {
    let (mut inputs, mut timings, mut last_ip) = (Vec::new(), Vec::new(), 0);
    while !bytes.is_empty() {
        let (packet, length) = Packet::parse(bytes, ItemBlock::Closed).expect("a whole packet");
        match packet {
            Packet::Tnt { .. } if length == 1 => inputs.push(Input::Tnt(Bits(bytes[0] >> 1))),
            Packet::Tip(ip) => {
                last_ip = ip.resolve(last_ip).expect("an address");
                inputs.push(Input::Tip { address: last_ip, bitness: None });
            }
            Packet::Mtc(_) | Packet::Cyc(_) if has_time => {
                inputs.extend(matches!(verdict(&packet), Timing::Tick).then_some(Input::Tick));
                timings.push(packet);
            }
            Packet::Pad | Packet::Mtc(_) | Packet::Cyc(_) => {}
            _ => panic!("{packet} is no common packet"),
        }
        bytes = &bytes[length..];
    }
    (inputs, timings, last_ip)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn tokens_mean_what_their_packets_do(bytes in packets(), has_time: bool) {
        let mut ends = Vec::new();
        for is_narrow in [true, false] {
            let (mut queue, mut targets) = (Queue::new(), Targets::new());
            let (mut read, mut last_ip, mut timings) = (0, 0, Vec::new());
            let mut timing = |packet: &Packet| {
                let verdict = if has_time { verdict(packet) } else { Timing::Skip };
                timings.extend((has_time && !matches!(verdict, Timing::Stop)).then_some(*packet));
                verdict
            };
            let numbering = &mut targets.numbering(View::plain(SpaceId(0)));
            while let more @ 1.. = match is_narrow {
                true => queue.fill_narrow(&bytes[read..], &mut last_ip, numbering, &mut timing),
                false => {
                    let timing = has_time.then_some(&mut timing);
                    queue.fill(&bytes[read..], &mut last_ip, numbering, timing)
                }
            } {
                read += more;
            }
            let inputs = queue.pending().iter().map(|&token| targets.input(token)).collect();
            prop_assert_eq!((inputs, timings, last_ip), parse(&bytes[..read], has_time));
            prop_assert_eq!(queue.padded().iter().nth_back(Phrase::TOKENS), Some(&Token::END));
            ends.push(read);
        }
        prop_assert_eq!(ends[0], ends[1]);
    }
}
