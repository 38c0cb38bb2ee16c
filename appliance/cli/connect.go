package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/berth/berth/appliance/internal/tenant"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/internal/sleep"
)

const (
	pollInterval = 100 * time.Millisecond
	// answerTimeout bounds one request for a status or an object.
	answerTimeout = 30 * time.Second
	// launchGrace lets a command follow `berth serve &` at once.
	launchGrace = time.Second
	// startTimeout is how long a command waits for a local daemon that is starting, perhaps with a download.
	startTimeout = 10 * time.Minute
)

// errNoDaemon reports that nothing holds the state directory.
var errNoDaemon = errors.New("no daemon is running")

// dial makes one attempt to reach the daemon. again is true if another might succeed with no help from the user.
func (a *app) dial(ctx context.Context, cmd *cobra.Command) (c *client.Client, status api.Status, again bool, err error) {
	if token, _ := carriedToken(cmd); token.Direct() { // a command that takes any other token has reported the error
		c, err = dialWithToken(ctx, token)
		return c, status, false, err
	}
	kubeconfig := a.kubeconfig
	if kubeconfig == "" {
		dir := state.Dir(a.stateDir)
		switch running, err := dir.InUse(); {
		case errors.Is(err, fs.ErrPermission):
			return nil, status, false, fmt.Errorf("%s is root's: run this with sudo, or pass --kubeconfig", dir)
		case err != nil:
			return nil, status, false, fmt.Errorf("look for a daemon: %w", err)
		case !running:
			return nil, status, false, fmt.Errorf("%w on %s: start one with `berth serve`, pass --state-dir or --kubeconfig, or use a gateway with `berth login`", errNoDaemon, dir)
		}
		kubeconfig = dir.AdminKubeconfig()
	}
	if c, err = client.New(kubeconfig); err != nil {
		_, missing := os.Stat(kubeconfig)
		return nil, status, a.kubeconfig == "" && missing != nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	if status, err = c.Daemon(ctx); err != nil {
		refused := apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) || errors.As(err, new(*tls.CertificateVerificationError))
		again = apierrors.IsServiceUnavailable(err) || a.kubeconfig == "" && !refused
		return nil, status, again, fmt.Errorf("reach the daemon through %s: %w", kubeconfig, err)
	}
	return c, status, false, nil
}

func dialWithToken(ctx context.Context, token tenant.Token) (*client.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	c, err := client.NewScoped(token.URL, token.CA, token.ID, tenant.Token{URL: token.URL, Secret: token.Secret}.Encode())
	if err == nil {
		_, err = c.KubernetesVersions(ctx)
	}
	if apierrors.IsUnauthorized(err) {
		return nil, errors.New("BERTH_TOKEN has expired or was revoked, or its daemon is still starting: `berth token create` makes a new one")
	} else if err != nil {
		return nil, fmt.Errorf("reach the daemon of BERTH_TOKEN: %w", err)
	}
	return c, nil
}

// connect returns a client for the daemon, and waits for one that is starting.
func (a *app) connect(cmd *cobra.Command) (*client.Client, error) {
	steps := stepper{cmd: cmd}
	for began := time.Now(); ; {
		c, status, again, err := a.dial(cmd.Context(), cmd)
		waited := time.Since(began)
		if waiting := again && waited < startTimeout || errors.Is(err, errNoDaemon) && waited < launchGrace; !waiting {
			warnOfDatabase(cmd, status)
			return c, err
		}
		if waited > launchGrace {
			steps.show(waitingFor(waited, err))
		}
		if !sleep.For(cmd.Context(), pollInterval) {
			return nil, context.Cause(cmd.Context())
		}
	}
}

// withDaemon gives a command a body that needs a daemon before anything else.
func (a *app) withDaemon(cmd *cobra.Command, run func(daemon *client.Client, args []string) error) *cobra.Command {
	return withBody(cmd, func(args []string) error {
		daemon, err := a.connect(cmd)
		if err != nil {
			return err
		}
		return run(daemon, args)
	})
}

// warnOfDatabase warns that objects' statuses are stale, since none can be stored while the database fails.
func warnOfDatabase(cmd *cobra.Command, status api.Status) {
	for _, check := range status.Checks {
		if check.Name == "database" && !check.OK {
			cmd.PrintErrln("warning: the status of objects may be out of date:", printable(check.Detail))
		}
	}
}

// waitingFor also gives the cause once a start would usually be over.
func waitingFor(waited time.Duration, cause error) string {
	if waited > 15*time.Second {
		return "still waiting for the daemon: " + cause.Error()
	}
	return "waiting for the daemon to start"
}

// waitFlags are --wait and its --timeout.
type waitFlags struct {
	wait    bool
	timeout duration
	// interval is the time between two looks, if not pollInterval.
	interval time.Duration
}

func addWait(cmd *cobra.Command, until string) *waitFlags {
	w := &waitFlags{timeout: duration(15 * time.Minute)}
	cmd.Flags().BoolVar(&w.wait, "wait", false, "wait until "+until)
	cmd.Flags().Var(&w.timeout, "timeout", "how long --wait waits; 0 is without end")
	return w
}

// poll calls look until it is done or fails, and shows each new step. A timeout names the last one.
func (w *waitFlags) poll(cmd *cobra.Command, look func(context.Context) (step string, done bool, err error)) error {
	steps := stepper{cmd: cmd}
	ctx := cmd.Context()
	if w.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(w.timeout))
		defer cancel()
	}
	// What is quick is looked at often.
	for began := time.Now(); ; {
		step, done, err := look(ctx)
		if done || err != nil {
			return err
		}
		if ctx.Err() == nil || steps.last == "" {
			steps.show(step)
		}
		sleep.For(ctx, max(w.interval, min(pollInterval/5+time.Since(began)/10, pollInterval)))
		if err := context.Cause(ctx); errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("gave up after %s, at this step: %s", time.Duration(w.timeout), steps.last)
		} else if err != nil {
			return err
		}
	}
}

// follow is poll for one object. look gets the object as it is now, or nil once it is gone.
func follow[T any, P interface {
	*T
	objects.Object
}](cmd *cobra.Command, daemon *client.Client, flags *waitFlags, was P, look func(now P) (step string, done bool, err error)) error {
	return flags.poll(cmd, func(ctx context.Context) (string, bool, error) {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		now := P(new(T))
		// An error is only a step, since the daemon may be restarting.
		if err := daemon.Get(ctx, objects.ObjectKeyFromObject(was), now); objects.IgnoreNotFound(err) != nil {
			return "the daemon does not answer: " + err.Error(), false, nil
		}
		if now.GetUID() != was.GetUID() {
			return look(nil)
		}
		return look(now)
	})
}

// deleteObject spares an object that was made again under the same name.
func deleteObject(ctx context.Context, daemon *client.Client, object objects.Object) error {
	return objects.IgnoreNotFound(daemon.Delete(ctx, object, objects.Preconditions{UID: new(object.GetUID())}))
}
