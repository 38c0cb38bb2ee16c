package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/config"
)

func (a *app) configCommand() *cobra.Command {
	return group("config", "Check and apply configuration files",
		&cobra.Command{
			Use: "check FILE", Short: "Print a file's effective configuration as JSON, or its error", Args: takes(1, 1),
			RunE: func(cmd *cobra.Command, args []string) error {
				var effective []byte
				var warnings []string
				err := interruptible(cmd.Context(), func() (err error) {
					effective, warnings, err = config.Describe(fileArgument(args[0]))
					return err
				})
				if err != nil {
					return err
				}
				for _, warning := range warnings {
					cmd.PrintErrln("warning:", printable(warning))
				}
				_, err = cmd.OutOrStdout().Write(effective)
				return err
			},
		},
		&cobra.Command{Use: "apply FILE", Short: "Change a running daemon's configuration", Args: takes(1, 1), RunE: a.applyConfig})
}

// fileArgument lets - stand for standard input, which is how a file gets through ssh.
func fileArgument(path string) string {
	if path == "-" {
		return "/dev/stdin"
	}
	return path
}

// interruptible returns at the first signal, and leaves read to end with the process. Nothing else stops a read of a
// terminal or of a pipe that nobody writes to.
func interruptible(ctx context.Context, read func() error) error {
	done := make(chan error, 1)
	go func() { done <- read() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Canceled
	}
}

func (a *app) applyConfig(cmd *cobra.Command, args []string) error {
	// Reading it here follows its includes from where the user is, and gives errors the file's name.
	var doc config.Document
	err := interruptible(cmd.Context(), func() (err error) {
		doc, err = config.LoadDocument(fileArgument(args[0]))
		return err
	})
	if err != nil {
		return err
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
