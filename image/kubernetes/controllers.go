//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/cache"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"
	manager "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	manageroptions "k8s.io/kubernetes/cmd/kube-controller-manager/app/options"
	scheduler "k8s.io/kubernetes/cmd/kube-scheduler/app"
	scheduleroptions "k8s.io/kubernetes/cmd/kube-scheduler/app/options"

	"github.com/berth/berth/components/kube/hosting"
)

// hostControllers lets the daemon run the other two members in the apiserver's process. They share its feature gates, its
// metrics and its signals, so each is started below its own command, which would set those up again.
func hostControllers() error {
	return hosting.Serve(map[string]hosting.Run{"kube-controller-manager": runControllerManager, "kube-scheduler": runScheduler})
}

func parse(sets cliflag.NamedFlagSets, args []string) error {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, set := range sets.FlagSets {
		flags.AddFlagSet(set)
	}
	return flags.Parse(args)
}

// logTo sends a member's lines to its own log. The few that are written without a context go to the apiserver's.
func logTo(ctx context.Context, log io.Writer) context.Context {
	return klog.NewContext(ctx, textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(log))))
}

func runControllerManager(ctx context.Context, args []string, log io.Writer) error {
	ctx = logTo(ctx, log)
	known, disabled, aliases := manager.KnownControllers(), manager.ControllersDisabledByDefault(), manager.ControllerAliases()
	options, err := manageroptions.NewKubeControllerManagerOptions()
	if err == nil {
		err = parse(options.Flags(known, disabled, aliases), args)
	}
	if err != nil {
		return fmt.Errorf("read the flags: %w", err)
	}
	config, err := options.Config(ctx, known, disabled, aliases)
	if err != nil {
		return fmt.Errorf("configure the controller-manager: %w", err)
	}
	config.Kubeconfig.Wrap(func(next http.RoundTripper) http.RoundTripper { return untilStopped{ctx.Done(), next} })
	return manager.Run(ctx, config.Complete())
}

// untilStopped keeps a controller that is slow to stop from acting beside the one that replaces it. Reads go on, since one
// that is still starting would exit the process without them.
type untilStopped struct {
	stopped <-chan struct{}
	next    http.RoundTripper
}

func (u untilStopped) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-u.stopped:
		if request.Method != http.MethodGet {
			return nil, errors.New("the controller-manager has been stopped")
		}
	default:
	}
	return u.next.RoundTrip(request)
}

func runScheduler(ctx context.Context, args []string, log io.Writer) (err error) {
	ctx, options := logTo(ctx, log), scheduleroptions.NewOptions()
	if err := parse(*options.Flags, args); err != nil {
		return fmt.Errorf("read the flags: %w", err)
	}
	if options.InformerName, err = cache.NewInformerName("kube-scheduler"); err != nil {
		return err
	}
	config, made, err := scheduler.Setup(ctx, options)
	if err != nil {
		return fmt.Errorf("configure the scheduler: %w", err)
	}
	return scheduler.Run(ctx, config, made)
}
