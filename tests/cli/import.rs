//! `ptprof import`, on streams that are written out by hand.

use std::fs;

use crate::support::Scratch;

/// `again: dec ecx; jnz again; syscall`
const CODE: &[u8] = b"\xff\xc9\x75\xfc\x0f\x05";

/// The trace of two rounds of [`CODE`] at `address`.
fn packets(address: u64) -> Vec<u8> {
    let (psb, psb_end, mode_64) = ([0x02, 0x82].repeat(8), [0x02, 0x23], [0x99, 0x01]);
    let (tip_pge, taken_then_not, tip_pgd) = (0xd1, 0b1100, 0x01);
    let address = address.to_le_bytes();
    [&psb[..], &psb_end, &mode_64, &[tip_pge], &address, &[taken_then_not, tip_pgd]].concat()
}

/// Imports `trace.pt` and returns the offsets from `base` of the instructions that ran.
fn offsets(scratch: &Scratch, options: &[&str], base: u64) -> Vec<u64> {
    scratch.ptprof(&[&["import", "--pt", "trace.pt"], options].concat()).success();
    let trace = scratch.ptprof(&["trace", "--instructions"]).success().stdout;
    let words = trace.lines().filter_map(|line| line.split(' ').next()).filter(|&word| word != "#");
    words.map(|word| u64::from_str_radix(word, 16).unwrap() - base).collect()
}

#[test]
fn bare_code_is_placed_at_its_address() {
    let scratch = Scratch::new();
    fs::write(scratch.path("trace.pt"), packets(0x1000)).unwrap();
    fs::write(scratch.path("a:b"), CODE).unwrap();
    assert_eq!(
        offsets(&scratch, &["--raw", "a:b:0x1000", "--cpu", "6/94"], 0x1000),
        [0, 2, 0, 2, 4]
    );
}

#[test]
fn a_wrapped_ring_is_read_from_its_oldest_byte() {
    let scratch = Scratch::new();
    // The oldest bytes are the end of a packet, and the wrap cuts the PSB.
    let mut ring = [&[0x7f, 0x00, 0xd1][..], &packets(0x1000)].concat();
    ring.rotate_left(9);
    let oldest = (ring.len() - 9).to_string();
    fs::write(scratch.path("trace.pt"), ring).unwrap();
    fs::write(scratch.path("code"), CODE).unwrap();
    scratch.ptprof(&["import", "--pt", "trace.pt"]).fails(1, "no PSB");
    assert_eq!(
        offsets(&scratch, &["--raw", "code:4096", "--wrap", &oldest], 0x1000),
        [0, 2, 0, 2, 4]
    );
}

#[test]
fn an_elf_file_is_placed_where_it_was_linked_or_at_a_base() {
    let scratch = Scratch::new();
    let bytes = Vec::from_iter(CODE.iter().map(u8::to_string)).join(",");
    fs::write(scratch.path("a.s"), format!(".globl _start\n_start: .byte {bytes}\n")).unwrap();
    scratch.run("cc", &["-nostdlib", "-static", "-o", "program", "a.s"]).success();
    let elf = fs::read(scratch.path("program")).unwrap();
    let word = |offset: usize| u64::from_le_bytes(elf[offset..][..8].try_into().unwrap());
    let (entry, lowest_segment) = (word(24), word(word(32) as usize + 16));

    for (argument, start) in
        [("program", entry), ("program:0x7000", entry - lowest_segment + 0x7000)]
    {
        fs::write(scratch.path("trace.pt"), packets(start)).unwrap();
        assert_eq!(offsets(&scratch, &["--elf", argument], start), [0, 2, 0, 2, 4]);
    }
}

#[test]
fn unusable_input_is_named_and_leaves_the_previous_recording_alone() {
    let scratch = Scratch::new();
    fs::write(scratch.path("ptprof.data"), "PERFILE2").unwrap();
    fs::write(scratch.path("trace.pt"), packets(0x1000)).unwrap();
    let import = |options: &[&str]| scratch.ptprof(&[&["import", "--pt"], options].concat());
    import(&["nonesuch"]).fails(1, "\"nonesuch\": No such file");
    import(&["ptprof.data"]).fails(1, "it is a perf.data file");
    import(&["trace.pt", "--elf", "trace.pt"]).fails(1, "not an ELF file");
    import(&["trace.pt", "--wrap", "999"]).fails(1, "--wrap");
    import(&["trace.pt", "--raw", "trace.pt:0xffffffffffffffff"]).fails(1, "end of memory");
    import(&["trace.pt", "--raw", "trace.pt"]).status(2);
    assert_eq!(fs::read(scratch.path("ptprof.data")).unwrap(), b"PERFILE2");
}
