// Package cli is Berth's command line. Results go to standard output, and progress and errors to standard error.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/internal/state"
)

// app holds what every command shares.
type app struct {
	version    string
	stateDir   string
	kubeconfig string
}

func rootCommand(version string, extra ...*cobra.Command) *cobra.Command {
	a := &app{version: version}
	root := group("berth", "Host many Kubernetes control planes on one machine",
		a.clusterCommand(), a.nodeCommand(), a.volumeCommand(), a.statusCommand(), a.applianceCommand(), a.configCommand(), a.versionCommand())
	root.AddCommand(group("market", "Sell and rent VMs on the compute market", a.marketUp(), a.marketDown(), a.marketStatus(), a.marketCheck(), a.marketOffers(),
		a.marketLogs(), a.marketTrust(), verifyRecord(), a.marketInvite(), a.marketRemove(), a.marketJoin(), a.marketLeave()),
		a.vmCommand(), a.linkCommand(), a.consoleCommand(), a.tokenCommand(), loginCommand(), logoutCommand())
	root.AddCommand(append(a.hostCommands(), extra...)...)
	root.Version, root.SilenceUsage, root.SilenceErrors = version, true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.PersistentFlags().StringVar(&a.stateDir, "state-dir", cmp.Or(os.Getenv("BERTH_STATE_DIR"), state.DefaultDir),
		"the local daemon's state `directory`; also BERTH_STATE_DIR")
	root.PersistentFlags().StringVar(&a.kubeconfig, "kubeconfig", "", "a copy of a remote daemon's admin.kubeconfig `file`")
	return root
}

// Run carries out the process's arguments and returns its exit code. extra are commands from other parts of Berth.
func Run(version string, extra ...*cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := rootCommand(version, extra...).ExecuteContext(ctx); err != nil {
		if code, ok := errors.AsType[exitCode](err); ok {
			return int(code)
		}
		if ctx.Err() != nil && errors.Is(err, context.Canceled) {
			err = errors.New("interrupted")
		}
		fmt.Fprintln(os.Stderr, "berth:", err)
		return 1
	}
	return 0
}

// group returns a command that only holds others, and fails on a word that names none of them.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cmd.Help()
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return fmt.Errorf("there is no command %q: did you mean `%s %s`?", args[0], cmd.CommandPath(), near[0])
			}
			return fmt.Errorf("there is no command %q: see `%s --help`", args[0], cmd.CommandPath())
		},
	}
	cmd.AddCommand(commands...)
	return cmd
}

// command returns a command without a body. It takes the arguments that use names ahead of any flag, where brackets mark
// an optional one, and shows the usage if their number is wrong.
func command(use, short string) *cobra.Command {
	names, _, _ := strings.Cut(use, " --")
	most := strings.Count(names, " ")
	least := most - strings.Count(names, "[")
	return &cobra.Command{Use: use, Short: short, Args: func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("wrong number of arguments: the usage is `%s`", cmd.UseLine())
		}
		return nil
	}}
}

func withBody(cmd *cobra.Command, run func(args []string) error) *cobra.Command {
	cmd.RunE = func(_ *cobra.Command, args []string) error { return run(args) }
	return cmd
}

func (a *app) versionCommand() *cobra.Command {
	cmd := command("version", "Print this program's version")
	return withBody(cmd, func([]string) error {
		return say(cmd, "berth %s %s %s/%s", a.version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	})
}
