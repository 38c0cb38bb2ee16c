package cli

import (
	"bufio"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/klog/v2"

	"github.com/berth/berth/appliance/internal/nodes/agent"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/wire"
)

// machineCommands act on this machine as a node.
func machineCommands() []*cobra.Command {
	run := command("run", "Run this machine as the node that it has joined as, in the foreground")
	run.RunE = func(cmd *cobra.Command, _ []string) error { return agent.Run(cmd.Context(), nodeLog(cmd)) }
	leave := command("leave", "Stop this machine's node and its pods, and forget its cluster")
	leave.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := agent.Leave(cmd.Context(), nodeLog(cmd)); err != nil {
			return err
		}
		return say(cmd, "this machine is no longer a node; `berth node delete` on the cluster's host removes its NodeClaim, and its local volumes stay in %s", wire.VolumesDir)
	}
	return []*cobra.Command{joinCommand(), run, leave}
}

// nodeLog passes on only the libraries' errors.
func nodeLog(cmd *cobra.Command) *slog.Logger {
	klog.SetSlogLogger(slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelError})))
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
}

func joinCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "join [TOKEN]", Short: "Make this machine a node, with the line that `berth node token` printed"}
	cmd.Long = `Make this machine a node, with the line that "berth node token CLUSTER" printed. It needs root.

The token is read from standard input unless it is given. With systemd the node becomes the service berth-node;
otherwise it runs in the foreground, and "berth node run" starts it again.`
	foreground := cmd.Flags().Bool("foreground", false, "install no service")
	return withBody(cmd, func(args []string) error {
		line := strings.Join(args, " ")
		if len(args) == 0 || line == "-" {
			line = readToken(cmd)
		}
		token, err := wire.ParseToken(line)
		if err != nil {
			return err
		}
		log := nodeLog(cmd)
		name, err := agent.Join(cmd.Context(), token, log)
		if err != nil {
			return err
		}
		if *foreground || !agent.HasSystemd() {
			cmd.PrintErrf("this machine has joined as node %s, and runs as that until this command ends\n", name)
			return agent.Run(cmd.Context(), log)
		}
		if err := agent.Install(cmd.Context()); err != nil {
			return err
		}
		return say(cmd, "this machine has joined as node %s; `journalctl --unit berth-node` shows its progress", name)
	})
}

// readToken takes one line from a terminal, and all of anything else. What cannot be read has no token in it.
func readToken(cmd *cobra.Command) string {
	input := io.LimitReader(cmd.InOrStdin(), wire.MaxLine)
	if term.IsTerminal(int(os.Stdin.Fd())) {
		cmd.PrintErr("Paste the join line: ")
		line, _ := bufio.NewReader(input).ReadString('\n')
		return line
	}
	text, _ := io.ReadAll(input)
	return string(text)
}

// RunLocalNode returns unless the daemon has started this process as a node on its own machine.
func RunLocalNode(args []string) { local.RunInit(args) }
