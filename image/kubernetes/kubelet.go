//go:build linux

package main

import (
	"context"
	"flag"
	"fmt"
	"os"

	"k8s.io/component-base/cli"
	kubelet "k8s.io/kubernetes/cmd/kubelet/app"
)

// runKubelet tells cAdvisor where containerd is, since its metrics would otherwise name no pod. The kubelet has no flag for that.
func runKubelet() (status int) {
	if socket := os.Getenv("CONTAINERD_ADDRESS"); socket != "" {
		if err := flag.Set("containerd", socket); err != nil {
			fmt.Fprintln(os.Stderr, "tell cAdvisor of containerd:", err)
			return 1
		}
	}
	return cli.Run(kubelet.NewKubeletCommand(context.Background()))
}
