package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/daemon"
	"github.com/berth/berth/appliance/internal/deps"
	"github.com/berth/berth/appliance/internal/doctor"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/settings"
	"github.com/berth/berth/appliance/internal/state"
)

// hostCommands act on this machine, not through a daemon.
func (a *app) hostCommands() []*cobra.Command {
	return []*cobra.Command{a.serveCommand(), a.doctorCommand(), group("deps", "Get the programs that Berth runs", a.installCommand())}
}

// onHost gives a command the flag --config, and a body that gets the options which all host commands share.
func (a *app) onHost(cmd *cobra.Command, run func(daemon.Options) error) *cobra.Command {
	options := daemon.Options{Version: a.version}
	cmd.Flags().StringVar(&options.ConfigFile, "config", "", "the configuration `file`; without it, the configuration that was last applied")
	return withBody(cmd, func([]string) error {
		if a.stateDir == "" {
			return errors.New("--state-dir is empty: name a directory")
		}
		var errState, errCache error
		options.StateDir, errState = filepath.Abs(a.stateDir)
		options.CacheDir, errCache = filepath.Abs(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), state.DefaultCache))
		if err := errors.Join(errState, errCache); err != nil {
			return err
		}
		var bars downloads
		defer bars.finish()
		options.Progress = bars.report
		return run(options)
	})
}

func (a *app) serveCommand() *cobra.Command {
	cmd := command("serve", "Run the daemon in the foreground")
	cmd.Long = `Run the daemon in the foreground. It writes admin.kubeconfig into the state directory.

SIGINT or SIGTERM stops all that it started, and keeps the data.
SIGHUP executes the binary again, perhaps a newer one, and leaves the clusters running.`
	listen := cmd.Flags().String("listen", "", "the control API's `address`, such as :7443")
	spares := cmd.Flags().Int("spares", 0, "how many control planes to start ahead of time for new clusters, if not the configured `number`")
	debug := cmd.Flags().Bool("debug", false, "also log what the embedded libraries say")
	return a.onHost(cmd, func(options daemon.Options) error {
		if *listen != "" {
			if err := config.CheckListen(*listen); err != nil {
				return fmt.Errorf("--listen: %w", err)
			}
		}
		if cmd.Flags().Changed("spares") {
			if err := config.CheckSpares(*spares); err != nil {
				return fmt.Errorf("--spares: %w", err)
			}
			options.Spares = spares
		}
		level := slog.LevelInfo
		if *debug {
			level = slog.LevelDebug
		}
		options.Listen, options.Log = *listen, slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
		// A log whose reader has gone must not end the daemon.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
		if err := reexecOnHangup(cmd.Context(), options); err != nil {
			return err
		}
		return daemon.Serve(cmd.Context(), options)
	})
}

func reexecOnHangup(ctx context.Context, options daemon.Options) error {
	// The path is taken now: after an update, /proc/self/exe names a file that was deleted.
	program, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program: %w", err)
	}
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for range hangups {
			if ctx.Err() == nil {
				options.Log.Info("executing the binary again", "path", program)
				// The new program inherits this, so that a second SIGHUP does not end it before it listens for one.
				signal.Ignore(syscall.SIGHUP)
				options.Log.Error("carrying on with the running binary", "err", reexec(ctx, program, cmp.Or(options.ConfigFile, state.Dir(options.StateDir).Config())))
				signal.Notify(hangups, syscall.SIGHUP)
			}
		}
	}()
	return nil
}

// reexec returns only if the program does not run, or does not take the configuration.
func reexec(ctx context.Context, program, configFile string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if output, err := exec.CommandContext(ctx, program, "config", "check", "--", configFile).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %.500s", err, output)
	}
	return syscall.Exec(program, os.Args, os.Environ())
}

func (a *app) installCommand() *cobra.Command {
	var version string
	cmd := command("install", "Fetch what serve otherwise fetches at its first start")
	nodes := cmd.Flags().Bool("nodes", false, "also fetch kubelet and kube-proxy, which serve fetches when a node first needs them")
	iroh := cmd.Flags().Bool("iroh", false, "also fetch dumbpipe, which serve fetches when it first needs iroh")
	vault := cmd.Flags().Bool("vault", false, "also fetch OpenBao, which serve fetches when a cluster first has a vault")
	cmd.Flags().StringVar(&version, "kubernetes", "", "the Kubernetes `version`, if not the configured one")
	return a.onHost(cmd, func(options daemon.Options) (err error) {
		if cmd.Flags().Changed("kubernetes") {
			if version, err = api.ParseWantedVersion(version); err != nil {
				return err
			}
		}
		doc, err := settings.Load(options.ConfigFile, state.Dir(options.StateDir))
		if err != nil {
			return err
		}
		listed := options.Programs().KubernetesVersions(doc.Config, time.Now())
		if version, err = kubeversion.Resolve(cmp.Or(version, doc.Config.Kubernetes.Version), listed.Versions()...); err != nil {
			return err
		}
		// The programs run as other users, who must be able to read them.
		syscall.Umask(0o022)
		found, err := options.Programs().Install(cmd.Context(), doc.Config, version, options.Progress)
		if err != nil {
			return err
		}
		t := table{{"kubernetes", found.Kubernetes}, {"postgres", cmp.Or(found.Postgres.Dir, "an external server")}}
		if *nodes {
			dir, err := options.Programs().InstallNodes(cmd.Context(), doc.Config, version, options.Progress)
			if err != nil {
				return err
			}
			t.add("nodes", dir)
		}
		if *iroh || deps.NeedsDumbpipe(doc.Config) {
			path, err := options.Programs().Cache.Dumbpipe(cmd.Context(), doc.Config.Market.Dumbpipe, options.Progress)
			if err != nil {
				return err
			}
			t.add("dumbpipe", path)
		}
		if *vault {
			path, err := options.Programs().Cache.OpenBao(cmd.Context(), doc.Config.Vault.Program, options.Progress)
			if err != nil {
				return err
			}
			t.add("openbao", path)
		}
		return t.print(cmd.OutOrStdout())
	})
}

func (a *app) doctorCommand() *cobra.Command {
	cmd := command("doctor", "Say what this host lacks, and how to get it")
	output := addOutput(cmd)
	return a.onHost(cmd, func(options daemon.Options) error {
		checks := doctor.Doctor{Programs: options.Programs()}.Run(cmd.Context(), options.ConfigFile)
		if _, status, _, err := a.dial(cmd.Context(), cmd); err == nil {
			for _, check := range status.Checks {
				if !slices.ContainsFunc(checks, func(known api.Check) bool { return known.Name == check.Name }) {
					checks = append(checks, check)
				}
			}
		}
		var t table
		t.addChecks(checks)
		if err := output.print(cmd, checks, t); err != nil {
			return err
		}
		return failedChecks(checks)
	})
}
