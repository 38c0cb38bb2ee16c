//go:build linux

// Kubernetes is all of Kubernetes' programs in one, unpatched. It runs the one that it is called as.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	// A CronJob may name a time zone, and a confined process has no files for those.
	_ "time/tzdata"

	// These register what upstream's programs have: kubectl's sign-in plugins, logs in JSON, and the metrics of clients and versions.
	_ "k8s.io/client-go/plugin/pkg/client/auth"
	"k8s.io/component-base/cli"
	"k8s.io/component-base/logs"
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"
	kubectl "k8s.io/kubectl/pkg/cmd"
	kubectlutil "k8s.io/kubectl/pkg/cmd/util"
	apiserver "k8s.io/kubernetes/cmd/kube-apiserver/app"
	manager "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	proxy "k8s.io/kubernetes/cmd/kube-proxy/app"
	scheduler "k8s.io/kubernetes/cmd/kube-scheduler/app"

	"github.com/berth/berth/components/kube/hosting"
	_ "github.com/berth/berth/image/kubernetes/untranslated"
)

func main() { os.Exit(run(filepath.Base(os.Args[0]))) }

func run(name string) (status int) {
	switch name {
	case "kube-apiserver":
		if os.Getenv(hosting.Variable) != "" {
			return cli.Run(clusterCommand())
		}
		return cli.Run(apiserver.NewAPIServerCommand())
	case "kube-controller-manager":
		return cli.Run(manager.NewControllerManagerCommand())
	case "kube-scheduler":
		return cli.Run(scheduler.NewSchedulerCommand())
	case "kubelet":
		return runKubelet()
	case "kube-proxy":
		return cli.Run(proxy.NewProxyCommand())
	case "kubectl":
		// kubectl logs while it builds its commands, before the flags are parsed. It reports a bad level when they are.
		_, _ = logs.GlogSetter(kubectl.GetLogVerbosity(os.Args))
		kubectlutil.CheckErr(cli.RunNoErrOutput(kubectl.NewDefaultKubectlCommand()))
		return 0
	}
	fmt.Fprintf(os.Stderr, "%s: call this program through a link named kube-apiserver, kube-controller-manager, kube-scheduler, kubelet, kube-proxy or kubectl\n", name)
	return 2
}
