//! The nodes' agent. It is built here so that one install brings both programs.

fn main() -> std::process::ExitCode {
    kbuild_agent::cli::main()
}
