//! Debian's Puppet, on nodes with systemd.

mod full {
    use crate::api_server::corpus;
    use crate::support::{Project, Ran, assert_holds, shell};
    use crate::trial::Trial;

    const SPEC: &str = r#"[cluster]
name = "demo"
files."/etc/token" = { secret = "token" }
[images.node]
packages = ["puppet-agent"]
[pools.web]
role = "plain"
image = "node"
puppet = { source = "puppet", classes = ["web"], variables."web::word" = "no" }
"#;

    /// Each run adds its word to `/var/runs`.
    fn write_class(project: &Project, word: &str, more: &str) {
        let class = format!(
            "class web(String $word, String $from_data) {{
               exec {{ \"/bin/sh -c 'echo {word} $word $from_data >>/var/runs'\": }}
               {more}
             }}"
        );
        project.write("puppet/modules/web/manifests/init.pp", class);
    }

    fn trial(hosts: &str) -> Trial {
        let project = Project::new(&format!("{SPEC}{hosts}\n"));
        write_class(&project, "first", "");
        project.write("puppet/data/common.yaml", "web::from_data: common\n");
        project.write("puppet/data/pool/web.yaml", "web::from_data: pool\n");
        Trial::new(project)
    }

    fn kbuild(trial: &Trial, words: &str) -> Ran {
        trial.run(&Vec::from_iter(
            ["kbuild"].into_iter().chain(words.split(' ')),
        ))
    }

    /// The words of the runs since it was last asked.
    fn runs(trial: &Trial, host: &str) -> String {
        let script = "touch /var/runs; cut -d' ' -f1 /var/runs | xargs; rm /var/runs";
        trial.ssh(host, script).ok().text().trim().to_owned()
    }

    #[track_caller]
    fn assert_shown_as_failed(trial: &Trial, why: &str) {
        let status = kbuild(trial, "status --json").json();
        assert_eq!(status["hosts"][0]["converged"], false, "{status}");
        assert_holds(&status["hosts"][0]["waiting_for"].to_string(), &[why]);
        kbuild(trial, "wait --timeout 1s").exits(1).says(&[why]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn listed_hosts_run_puppet_once_and_stop_at_its_first_failure() {
        let trial = trial("hosts = { one = '192.0.2.10', two = '192.0.2.11' }");
        let project = &trial.project;
        let both = || ["one", "two"].map(|host| runs(&trial, host));
        trial.up(&[]).ok();
        let first = trial.ssh("one", "cat /var/runs").ok().text();
        assert_eq!(first, "first no pool\n");
        assert_eq!(both(), ["first", "first"]);

        project.edit("role =", "files.'/etc/motd'.text = 'a'\nrole =");
        kbuild(&trial, "reapply --yes").ok();
        trial.reboot("one");
        kbuild(&trial, "wait").ok();
        assert_eq!(both(), ["", ""]);

        write_class(project, "bad", "exec { '/bin/false': }");
        let plan = kbuild(&trial, "plan").ok().text();
        assert_holds(&plan, &["puppet/modules/web/manifests/init.pp"]);
        let failed = kbuild(&trial, "reapply --yes").exits(1);
        failed.says(&["exit status 6", "/bin/false", "went back"]);
        assert_eq!(both(), ["bad first", ""]);
        assert_shown_as_failed(&trial, "exit status 6");

        write_class(project, "bad", "fail(file('/etc/token'))");
        let failed = kbuild(&trial, "reapply --yes").exits(1);
        let said = failed.says(&["exit status 1", "***"]).stderr;
        let token = trial.ssh("one", "cat /etc/token").ok().text();
        assert!(!said.contains(token.trim()), "{said}");
        assert_eq!(both(), ["first", ""]);

        // Going back fails too, and a host that is down still stops the next rollout.
        (trial.ssh("one", "mount --bind /dev/null /usr/bin/puppet")).ok();
        for word in ["second", "third"] {
            write_class(project, word, "");
            (kbuild(&trial, "reapply --yes").exits(1)).says(&["not installed"]);
        }
        write_class(project, "first", "");
        assert_shown_as_failed(&trial, "not installed");
        kbuild(&trial, "reapply --yes").exits(1);
        trial.ssh("one", "umount /usr/bin/puppet").ok();
        kbuild(&trial, "reapply --yes").ok();
        assert_eq!(both(), ["first", ""]);

        tarmaks_hierarchy_resolves_in_order(&trial);
    }

    fn tarmaks_hierarchy_resolves_in_order(trial: &Trial) {
        let (Some(corpus), project) = (corpus(), &trial.project) else {
            return;
        };
        let name = trial.ssh("one", "puppet config print certname").ok().text();
        let (corpus, name) = (corpus.display(), name.trim());
        let script = format!(
            "rm -r puppet; mkdir puppet; cd puppet
             cp -r --no-preserve=mode {corpus}/tarmak/{{hiera.yaml,hieradata}} .; cd hieradata
             mkdir node cloudprovider environment
             for level in node/{name} cloudprovider/aws environment/prod environment/other; do
               echo \"classes: [${{level%/*}}]\" >$level.yaml
             done"
        );
        shell(project, &script).ok();
        let site = "file { '/var/seen': content => [
            lookup('classes', Array, 'unique'), lookup('tarmak::role'),
            lookup('kubernetes::kubelet::role'), String(defined('web')),
        ].flatten.join(' ') }";
        project.write("puppet/manifests/site.pp", site);
        let keys = "classes = ['of_pool'], variables.classes = ['variables'], facts = { \
                    tarmak_role = 'master', tarmak_cloudprovider = 'aws', tarmak_environment = 'prod' }";
        project.edit(
            "classes = [\"web\"], variables.\"web::word\" = \"no\"",
            keys,
        );
        kbuild(trial, "reapply --yes --host one").ok();
        // The last word shows that the module of the last tarball is gone.
        assert_eq!(
            trial.ssh("one", "cat /var/seen").ok().text(),
            "node variables vault_client tarmak::master tarmak::worker tarmak::overlay_calico \
             kubernetes_addons::metrics_server kubernetes_addons::heapster \
             kubernetes_addons::influxdb kubernetes_addons::grafana cloudprovider environment \
             of_pool site_module::docker master master false"
        );
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_pool_that_pulls_runs_puppet_and_reports_its_failure() {
        let trial = trial("count = 1\n[pull]\nurl = 's3://example-fleet/kbuild'");
        let (project, host) = (&trial.project, "web-1");
        trial.up(&[]).ok();
        kbuild(&trial, "wait").ok();
        assert_eq!(runs(&trial, host), "first");

        let only_failure = "class web($word) { exec { '/bin/false': } }";
        project.write("puppet/modules/web/manifests/init.pp", only_failure);
        (kbuild(&trial, "reapply --yes").exits(1)).says(&["exit status 4"]);
        assert_shown_as_failed(&trial, "exit status 4");
        assert_eq!(runs(&trial, host), "first");

        write_class(project, "second", "");
        kbuild(&trial, "reapply --yes").ok();
        assert_eq!(runs(&trial, host), "second");
        kbuild(&trial, "wait").ok();
    }
}
