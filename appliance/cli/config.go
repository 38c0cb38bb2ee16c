package cli

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/config"
)

func checkConfig() *cobra.Command {
	cmd := command("check FILE", "Print what a configuration, user data or a network-config means as JSON, or its error")
	return withBody(cmd, func(args []string) error {
		var warnings []string
		effective, err := interruptible(cmd.Context(), func() (effective []byte, err error) {
			effective, warnings, err = config.Describe(fileArgument(args[0]))
			return effective, err
		})
		if err != nil {
			return err
		}
		for _, warning := range warnings {
			cmd.PrintErrln("warning:", printable(warning))
		}
		_, err = cmd.OutOrStdout().Write(effective)
		return err
	})
}

func (a *app) configCommand() *cobra.Command {
	apply := command("apply FILE", "Change a running daemon's configuration")
	apply.RunE = a.applyConfig
	return group("config", "Check and apply configuration files", checkConfig(), apply)
}

// fileArgument lets - stand for standard input, which is how a file gets through ssh.
func fileArgument(path string) string {
	if path == "-" {
		return "/dev/stdin"
	}
	return path
}

func (a *app) applyConfig(cmd *cobra.Command, args []string) error {
	// Reading it here follows its includes from where the user is, and gives errors the file's name.
	doc, err := interruptible(cmd.Context(), func() (config.Document, error) { return config.LoadDocument(fileArgument(args[0])) })
	if err != nil {
		return err
	}
	if len(doc.Files) > 0 {
		cmd.PrintErrln("warning: write_files is not applied: only a seed can give a machine files, at its next boot")
	}
	text, err := json.Marshal(doc)
	if err != nil {
		return fmt.Errorf("encode the configuration: %w", err)
	}
	c, err := a.connect(cmd)
	if err != nil {
		return err
	}
	result, err := c.ApplyConfig(cmd.Context(), text)
	if err != nil {
		return err
	}
	var t table
	if len(result.Applied) > 0 {
		t.add("applied:", strings.Join(result.Applied, ", "))
	}
	if len(result.NeedRestart) > 0 {
		t.add("needs a restart:", strings.Join(result.NeedRestart, ", "))
	}
	if t == nil {
		t.add("nothing changed")
	}
	if result.StartupFile != "" {
		cmd.PrintErrf("note: the daemon was started with --config %s, which wins again at its next start\n", result.StartupFile)
	}
	return t.print(cmd.OutOrStdout())
}
