//! The decoder on recordings that the tests assemble. With the `libipt` feature, the scenarios and
//! the random executions also go through Intel's decoder.

mod code;
mod container;
mod damage;
mod limits;
mod packets;
mod random;
mod scenarios;
mod sharing;
mod support;
mod threads;
mod time;
