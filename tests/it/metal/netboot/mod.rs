//! `kbuild serve`

mod full;
mod packets;
mod rack;
mod serve;
