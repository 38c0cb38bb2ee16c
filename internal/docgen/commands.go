package main

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

// writeCommands writes the help of each command below path, without the flags that all of them have.
func writeCommands(page *strings.Builder, berth string, path []string) error {
	help := exec.Command(berth, append(slices.Clone(path), "--help")...)
	help.Env = []string{} // a variable would show as a flag's default
	output, err := help.Output()
	if err != nil {
		return fmt.Errorf("run %v: %w", help.Args, err)
	}
	about, usage, _ := strings.Cut(string(output), "\nUsage:\n")
	if _, listed, isGroup := strings.Cut(usage, "Available Commands:\n"); isGroup {
		if len(path) == 1 {
			fmt.Fprintf(page, "\n## berth %s\n\n%s", path[0], about)
		}
		listed, _, _ = strings.Cut(listed, "\n\n")
		for line := range strings.Lines(listed) {
			if name := strings.Fields(line)[0]; name != "help" && name != "completion" {
				if err := writeCommands(page, berth, append(path, name)); err != nil {
					return err
				}
			}
		}
		return nil
	}
	common := regexp.MustCompile(`(?m)^((Global )?Flags:\n|  -h, --help .*\n| +--state-dir .*\n| +--kubeconfig .*\n)`)
	fmt.Fprintf(page, "\n#%s berth %s\n\n%s\n```text\n%s\n```\n",
		strings.Repeat("#", min(len(path), 2)), strings.Join(path, " "), about, strings.TrimSpace(common.ReplaceAllString(usage, "")))
	return nil
}
