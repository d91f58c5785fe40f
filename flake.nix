{
  description = "Builds hash-named node images, config and certificates for Kubernetes clusters";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs = { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      manifest = lib.importTOML ./Cargo.toml;
      forEachSystem = make:
        lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (system: make system nixpkgs.legacyPackages.${system});
      build = pkgs: pkgs.rustPlatform.buildRustPackage {
        pname = "kbuild";
        inherit (manifest.workspace.package) version;
        src = self;
        cargoLock.lockFile = ./Cargo.lock;
        postInstall = ''
          bash scripts/write-share $out/bin/kbuild $out/share
        '';
        meta = {
          inherit (manifest.package) description;
          mainProgram = "kbuild";
        };
      };
    in
    {
      # Static, because the agent beside kbuild goes into images, which have no /nix/store.
      packages = forEachSystem (_: pkgs: { default = build pkgs.pkgsStatic; });

      devShells = forEachSystem (_: pkgs: {
        default = pkgs.mkShell {
          packages = with pkgs; [ cargo clippy openssh rustc rustfmt shellcheck ];
        };
      });

      # Building the package runs `cargo test`.
      checks = forEachSystem (system: pkgs: {
        package = self.packages.${system}.default;
        scripts = pkgs.runCommand "kbuild-scripts" { nativeBuildInputs = [ pkgs.shellcheck ]; } ''
          cd ${self} && grep -rlIZ '^#!/.*sh$' --exclude='*.rs' --exclude='*.md' . | xargs -0 shellcheck --external-sources
          touch $out
        '';
        format = pkgs.runCommand "kbuild-format" { nativeBuildInputs = [ pkgs.cargo pkgs.rustfmt ]; } ''
          cd ${self} && cargo fmt --all --check && touch $out
        '';
      });
    };
}
