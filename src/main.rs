//! The command line.

fn main() -> std::process::ExitCode {
    kbuild::spec::serve_if_asked().unwrap_or_else(kbuild::cli::main)
}
