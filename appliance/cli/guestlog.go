package cli

import (
	"bufio"
	"errors"
	"io"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api/client"
)

var terminalCodes = regexp.MustCompile(`\x1b\[[0-9;=?!]*[a-zA-Z]`)

func (a *app) marketLogs() *cobra.Command {
	var tail int
	var follow bool
	cmd := &cobra.Command{
		Use: "logs GUEST", Short: "Print the serial output of a guest that this machine runs", Args: takes(1, 1),
		RunE: a.withDaemon(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			log, err := daemon.GuestLog(cmd.Context(), args[0], tail, follow)
			if err != nil {
				return err
			}
			defer log.Close()
			if err := copyPrintable(cmd.OutOrStdout(), log); cmd.Context().Err() == nil {
				return err
			}
			return nil
		}),
	}
	cmd.Flags().IntVar(&tail, "tail", -1, "print only the last `lines`")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on printing what is added")
	return cmd
}

// copyPrintable copies a stranger's lines without what would steer the operator's terminal. Long ones are folded.
func copyPrintable(to io.Writer, from io.Reader) error {
	for lines := bufio.NewReader(from); ; {
		line, _, err := lines.ReadLine()
		if err == nil {
			_, err = io.WriteString(to, printable(terminalCodes.ReplaceAllString(string(line), ""))+"\n")
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
