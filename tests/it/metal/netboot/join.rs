//! What `serve` does once a machine is installed, with a namespace node for that machine.

mod full {
    use crate::metal::netboot::rack::{hear, serve};
    use crate::trial::with_example_image;

    const POOL: &str = r#"
        [network]
        nodes = "192.0.2.0/24"
        [pools.rack]
        role = "plain"
        image = "node"
        hosts.one = { address = "192.0.2.21", mac = "52:54:00:00:00:21" }
        units."shy.service".text = """
        [Service]
        Type=oneshot
        RemainAfterExit=yes
        ExecStart=sh -c 'seq 20; test -e /run/tried || ! touch /run/tried'
        [Install]
        WantedBy=multi-user.target
        """
    "#;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_failed_try_is_told_with_its_cause_and_the_next_one_joins() {
        let trial = with_example_image("", POOL);
        trial.up(&["--no-apply"]).ok();
        let record = "version = 1\nmachines.one.stage = 'installed'";
        std::fs::write(trial.dir().join("kbuild.machines"), record).unwrap();
        let status = trial.status();
        let interface = status["hosts"][0]["interface"].as_str().unwrap();

        let serve = serve(&trial, interface, &[]);
        hear(&serve, "one: has joined");
        let said = serve.said();
        let warning = said.split_once("warning: one: try 1 of 3 to join has failed");
        let has_cause = warning.is_some_and(|(_, rest)| rest.contains("shy.service failed"));
        assert!(has_cause && !said.contains("try 2"), "{said}");
    }
}
