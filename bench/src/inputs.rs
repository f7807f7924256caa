//! Generates the programs' inputs from a seed.

use std::io::{self, Write};

use fastrand::Rng;

/// Lines of made-up words and some numbers. As in prose, a few words are frequent and most rare.
pub fn text(random: &mut Rng, lines: u64, out: &mut impl Write) -> io::Result<()> {
    const WORDS: f64 = 30_000.0;
    let words: Vec<_> = (0..WORDS as usize).map(|_| word(random)).collect();
    for _ in 0..lines {
        for _ in 0..random.usize(3..14) {
            write!(out, "{} ", words[WORDS.powf(random.f64()) as usize - 1])?;
        }
        writeln!(out, "{}", random.u32(..100_000))?;
    }
    Ok(())
}

fn word(random: &mut Rng) -> String {
    let syllables = (0..random.usize(1..5)).map(|_| {
        format!("{}{}", pick(random, "t n s r l d m k p b st tr ch"), pick(random, "a e i o u ea"))
    });
    syllables.collect()
}

fn pick<'a>(random: &mut Rng, choices: &'a str) -> &'a str {
    let index = random.usize(..choices.split(' ').count());
    choices.split(' ').nth(index).unwrap_or_default()
}

/// C functions with loops, switches, calls and pointers, which take a compiler through most of
/// its passes.
pub fn c_source(random: &mut Rng, functions: u64, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "struct node {{ struct node *next; long key; double weight; char tag[8]; }};")?;
    writeln!(out, "extern long table[256]; long f0(struct node *, long, long);")?;
    for function in 1..=functions {
        writeln!(out, "long f{function}(struct node *p, long a, long b) {{\n  long c = a ^ b;")?;
        for _ in 0..6 {
            writeln!(out, "  {}", statement(random, function, 2))?;
        }
        writeln!(out, "  return a + b + c;\n}}")?;
    }
    Ok(())
}

fn statement(random: &mut Rng, function: u64, depth: u32) -> String {
    let (variable, value) = (pick(random, "a b c"), expression(random, 2));
    let kind = random.u32(..if depth == 0 { 4 } else { 8 });
    let callee = random.u64(function.saturating_sub(8)..function);
    let mut inner = || statement(random, function, depth - 1);
    match kind {
        0 => format!("{variable} += {value};"),
        1 => format!("table[{variable} & 255] = {value};"),
        2 => format!("p->weight *= {value};"),
        3 => format!("{variable} = f{callee}(p->next, {value}, c);"),
        4 => format!("if ({value} > {variable}) {{ {} }} else {{ {} }}", inner(), inner()),
        5 => format!("for (int i = 0; i < {variable}; i++) {{ c += table[i]; {} }}", inner()),
        6 => format!("while (p->key < {value}) {{ p = p->next; {} }}", inner()),
        _ => format!("switch ({value}) {{ case 1: {} break; case 5: {} }}", inner(), inner()),
    }
}

fn expression(random: &mut Rng, depth: u32) -> String {
    if depth == 0 {
        return pick(random, "a b c a b c p->key p->tag[2] table[c&255] 3 40 1021").to_owned();
    }
    let (left, right) = (expression(random, depth - 1), expression(random, depth - 1));
    format!("({left} {} {right})", pick(random, "+ - * & | ^"))
}
