//! The command line.

fn main() -> std::process::ExitCode {
    kbuild::cli::main()
}
