fn main() -> std::process::ExitCode {
    kbuild_agent::cli::main()
}
