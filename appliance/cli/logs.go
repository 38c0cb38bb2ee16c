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

// addLogFlags adds --tail and --follow.
func addLogFlags(cmd *cobra.Command) (tail *int, follow *bool) {
	tail = cmd.Flags().Int("tail", -1, "print only the last `lines`")
	return tail, cmd.Flags().BoolP("follow", "f", false, "go on printing what is added")
}

func (c *clusters) logs() *cobra.Command {
	cmd := c.named("logs NAME [MEMBER]", "Print the log of kube-apiserver, kube-controller-manager, kube-scheduler, audit or vault")
	tail, follow := addLogFlags(cmd)
	return c.onTarget(cmd, func(t target, args []string) error {
		log, err := t.daemon.Logs(cmd.Context(), t.Cluster, append(args, "kube-apiserver")[0], *tail, *follow)
		if err != nil {
			return err
		}
		defer log.Close()
		if _, err = io.Copy(cmd.OutOrStdout(), log); cmd.Context().Err() != nil {
			return nil
		}
		return err
	})
}

func (a *app) marketLogs() *cobra.Command {
	cmd := command("logs GUEST", "Print the serial output of a guest that this machine runs")
	tail, follow := addLogFlags(cmd)
	return a.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		log, err := daemon.GuestLog(cmd.Context(), args[0], *tail, *follow)
		if err != nil {
			return err
		}
		defer log.Close()
		if err = copyPrintable(cmd.OutOrStdout(), log); cmd.Context().Err() != nil {
			return nil
		}
		return err
	})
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
