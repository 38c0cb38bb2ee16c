//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/spf13/cobra"
	extensionsopenapi "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/flagz"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/compatibility"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/component-base/version"
	"k8s.io/klog/v2"
	aggregatoropenapi "k8s.io/kube-aggregator/pkg/generated/openapi"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/berth/berth/image/kubernetes/dialing"
)

// clusterCommand is kube-apiserver as the daemon starts it: the one process of a cluster. It takes upstream's flags.
func clusterCommand() *cobra.Command {
	flags := options.NewServerRunOptions()
	command := &cobra.Command{Use: "kube-apiserver", Args: cobra.NoArgs, SilenceUsage: true, RunE: func(*cobra.Command, []string) error {
		ctx := server.SetupSignalContext()
		completed, err := complete(ctx, flags)
		if err != nil {
			return fmt.Errorf("read the flags: %w", err)
		}
		return runCluster(ctx, completed)
	}}
	sets := flags.Flags()
	flags.Flagz = flagz.NamedFlagSetsReader{FlagSets: sets}
	for _, set := range sets.FlagSets {
		command.Flags().AddFlagSet(set)
	}
	return command
}

// complete puts the flags that concern the whole process into force.
func complete(ctx context.Context, flags *options.ServerRunOptions) (completed options.CompletedOptions, err error) {
	rest.SetDefaultWarningHandler(rest.NoWarnings{})
	globals := flags.GenericServerRunOptions.ComponentGlobalsRegistry
	if err := globals.Set(); err != nil {
		return completed, err
	}
	gates := globals.FeatureGateFor(compatibility.DefaultKubeComponent).(featuregate.MutableFeatureGate)
	if err := logsapi.ValidateAndApply(flags.Logs, gates); err != nil {
		return completed, err
	}
	gates.AddMetrics()
	globals.AddMetrics()
	if completed, err = flags.Complete(ctx); err != nil {
		return completed, err
	}
	completed.InformerName, err = cache.NewInformerName("kube-apiserver")
	return completed, errors.Join(append(completed.Validate(), err)...)
}

func runCluster(ctx context.Context, flags options.CompletedOptions) error {
	klog.InfoS("Starting", "version", version.Get().GitVersion)
	setTimerSlack(usualSlack)
	go followLoad()
	if err := hostControllers(); err != nil {
		return err
	}
	// The store is prepared on one core while the other makes the configuration.
	preparing := make(chan error, 1)
	var prepared bool
	go func() {
		var err error
		prepared, err = prepareStore(ctx, flags.Etcd.StorageConfig)
		preparing <- err
	}()
	config, err := app.NewConfig(flags)
	if err := errors.Join(err, <-preparing); err != nil {
		return err
	}
	core := config.KubeAPIs.ControlPlane.Generic
	if prepared {
		core.DisabledPostStartHooks.Insert(defaultsHooks()...)
	}
	core.SkipOpenAPIInstallation = true
	describeWith(&config.ApiExtensions.GenericConfig.Config, extensionsopenapi.GetOpenAPIDefinitions)
	describeWith(&config.Aggregator.GenericConfig.Config, aggregatoropenapi.GetOpenAPIDefinitions)
	if err := limitConnections(core.LoopbackClientConfig); err != nil {
		return fmt.Errorf("configure the apiserver's own client: %w", err)
	}
	authentication := &config.Aggregator.GenericConfig.Authentication
	trustFront(authentication)
	authentication.Authenticator = newDozer().watch(authentication.Authenticator)

	completed, err := config.Complete()
	if err != nil {
		return fmt.Errorf("configure the apiserver: %w", err)
	}
	chain, err := app.CreateServerChain(completed)
	if err != nil {
		return fmt.Errorf("make the apiserver: %w", err)
	}
	serveOpenAPI(chain.GenericAPIServer.NextDelegate().(*server.GenericAPIServer).Handler, core, os.Args)
	runnable, err := chain.PrepareRun()
	if err != nil {
		return fmt.Errorf("prepare the apiserver: %w", err)
	}
	// These take 6 MiB, and whoever needs them after this makes them again.
	core.OpenAPIV3Config.Definitions = nil
	if err := serveFront(flags.SecureServing.BindPort, chain.GenericAPIServer.Handler); err != nil {
		return err
	}
	return runnable.Run(ctx)
}

// limitConnections spares the start a TLS handshake for each of the apiserver's informers, which all dial at once before one
// connection serves them. Clients with the same configuration share a transport.
func limitConnections(loopback *rest.Config) error {
	transport, err := rest.TransportFor(loopback)
	for err == nil {
		switch t := transport.(type) {
		case utilnet.RoundTripperWrapper:
			transport = t.WrappedRoundTripper()
		case *http.Transport:
			dialing.InTurn(t)
			return nil
		default:
			err = fmt.Errorf("its transport is a %T", t)
		}
	}
	return err
}
