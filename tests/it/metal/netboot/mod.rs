//! `kbuild serve`

mod full;
mod join;
mod packets;
mod rack;
mod serve;
