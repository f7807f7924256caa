//! `ptprof man` and `ptprof completions`.

use crate::support::Scratch;

#[test]
fn the_manual_has_a_section_for_each_command() {
    let scratch = Scratch::new();
    let page = scratch.ptprof(&["man"]).success().stdout;
    let help = scratch.ptprof(&["--help"]).success().stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = Vec::from_iter(listed.map_while(|line| line.split_whitespace().next()));
    assert!(commands.contains(&"record"), "{help}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert!(page.contains(&format!(".SH \"PTPROF {}\"", command.to_uppercase())), "{command}");
    }
    assert!(page.contains(r"\-\-buffer\-size"));
}

#[test]
fn bash_completes_an_option() {
    let scratch = Scratch::new();
    let script = scratch.ptprof(&["completions", "bash"]).success().stdout;
    let complete = "COMP_WORDS=(ptprof record --sn); COMP_CWORD=2
                    _ptprof ptprof --sn record; echo $COMPREPLY";
    std::fs::write(scratch.path("complete"), script + complete).unwrap();
    assert_eq!(scratch.run("bash", &["complete"]).success().stdout, "--snapshot\n");
}
