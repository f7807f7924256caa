//! Phrases: many steps for the price of one.
//!
//! Most of a trace is predictable: a program's uncertainty sits in a few branches. So each frequent
//! key is given its likeliest continuation, with a *cut* at each place where the program often
//! leaves that. The hot loop compares the tokens and the return stack with what the phrase expects,
//! and goes to the last cut that they bear out. A bad guess costs only time.

mod build;
mod trainer;

use super::cache::{Key, Move};
use super::graph::StateId;
use super::tokens::Token;
pub(super) use trainer::Trainer;

/// Which steps may reach a consumer joined into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phrasing {
    /// None.
    None,
    /// Those that look like one step to a call stack. Any call among them but the last has returned
    /// and arrived, and nothing follows a return, or a jump that
    /// [`Consumer::ends_step`](super::Consumer::ends_step) picked, outside those calls.
    Framed,
    /// Any but those with a timestamp.
    Any,
}

#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub(super) struct Phrase {
    /// The tokens after the key's own. The last is never needed.
    tokens: [Token; Self::TOKENS],
    /// The top of the return stack, oldest first.
    returns: [StateId; Self::RETURNS],
    /// How many cuts need no more than this many of `tokens`.
    by_tokens: [u8; Self::TOKENS],
    /// How many cuts need no more of `returns` than these bits stand for.
    by_returns: [u8; 1 << Self::RETURNS],
    /// From the shortest on.
    pub cuts: [Cut; Self::CUTS],
}

/// The steps of a phrase, from its start up to some place.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Cut {
    /// See [`Move`].
    ids: [u32; Self::MOST_STEPS + Self::MOST_PUSHES],
    pub whole: Move,
}

impl Cut {
    /// After joining.
    pub const MOST_STEPS: usize = 8;
    pub const MOST_PUSHES: usize = Phrase::RETURNS;
}

impl Phrase {
    pub const TOKENS: usize = 32;
    /// The most that a cut pops.
    pub const RETURNS: usize = 4;
    const CUTS: usize = 14;

    /// It has no cuts.
    pub const NEVER: Self = {
        let whole = Move {
            next: Key::NONE,
            advance: 0,
            token_mask: 0,
            state_mask: 0,
            pops: 0,
            pushes: 0,
            steps: 0,
            phrase: 0,
        };
        Self {
            tokens: [Token::END; _],
            returns: [StateId::NONE; _],
            by_tokens: [0; _],
            by_returns: [0; _],
            cuts: [Cut { ids: [0; _], whole }; _],
        }
    };

    /// The number, from 1, of the last cut that these bear out, or else zero.
    ///
    /// # Safety
    ///
    /// With `AVX2`, the processor must have that.
    #[inline(always)]
    pub unsafe fn longest_cut<const AVX2: bool>(
        &self,
        tokens: &[Token; Self::TOKENS],
        returns: &[StateId; Self::RETURNS],
    ) -> u8 {
        let (tokens, returns) = match AVX2 {
            // SAFETY: the caller's promise.
            #[cfg(target_arch = "x86_64")]
            true => unsafe { self.compare_with_avx2(tokens, returns) },
            _ => (equal(tokens, &self.tokens), equal(returns, &self.returns)),
        };
        let leading = (!tokens | 1 << (Self::TOKENS - 1)).trailing_zeros();
        self.by_tokens[leading as usize].min(self.by_returns[returns as usize % 16])
    }

    /// As [`equal`], for the tokens and for the returns.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    #[inline]
    fn compare_with_avx2(
        &self,
        tokens: &[Token; Self::TOKENS],
        returns: &[StateId; Self::RETURNS],
    ) -> (u32, u32) {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy;
        // SAFETY: both sides are plain integers of the same size.
        let (tokens, returns): ([[__m256i; 2]; 2], [__m128i; 2]) = unsafe {
            (
                [transmute_copy(tokens), transmute_copy(&self.tokens)],
                [transmute_copy(returns), transmute_copy(&self.returns)],
            )
        };
        let half = |index: usize| _mm256_cmpeq_epi16(tokens[0][index], tokens[1][index]);
        let tokens =
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(half(0), half(1)));
        let returns = _mm_castsi128_ps(_mm_cmpeq_epi32(returns[0], returns[1]));
        (_mm256_movemask_epi8(tokens) as u32, _mm_movemask_ps(returns) as u32)
    }
}

/// A bit for each place at which the two hold the same.
#[inline(always)]
fn equal<T: PartialEq>(a: &[T], b: &[T]) -> u32 {
    a.iter().zip(b).rfold(0, |bits, (a, b)| bits << 1 | u32::from(a == b))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_longest_cut_ends_at_the_first_surprise(
            surprises in prop::array::uniform32(prop::bool::weighted(0.05)),
            equal_returns in 0..16_u8,
        ) {
            let by_tokens = std::array::from_fn(|count| count as u8);
            let by_returns = std::array::from_fn(|bits| 2 * bits as u8 + 1);
            let phrase = Phrase { by_tokens, by_returns, ..Phrase::NEVER };
            let tokens = surprises.map(|is_other| Token(u16::from(is_other) << 15));
            let returns = std::array::from_fn(|index| StateId((!equal_returns >> index & 1).into()));
            let leading = surprises.iter().take_while(|is_other| !**is_other).count() as u8;
            let expected = leading.min(2 * equal_returns + 1);

            // SAFETY: it uses no feature.
            prop_assert_eq!(unsafe { phrase.longest_cut::<false>(&tokens, &returns) }, expected);
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                // SAFETY: the processor has the feature.
                prop_assert_eq!(unsafe { phrase.longest_cut::<true>(&tokens, &returns) }, expected);
            }
        }
    }
}
