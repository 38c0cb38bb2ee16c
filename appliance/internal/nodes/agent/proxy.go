//go:build linux

package agent

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"regexp"

	"github.com/berth/berth/components/kube"
)

// iptablesDir is where the runtime has iptables. It is apart from the other programs, which should find the machine's own.
const iptablesDir = "iptables"

// chooseProxyMode asks the kernel whether it can pick a backend at random, as kube-proxy's nftables mode needs.
func chooseProxyMode(ctx context.Context) (kube.ProxyMode, error) {
	if checkRule(ctx, "numgen random mod 2 == 0 accept") == nil {
		return kube.ProxyNFTables, nil
	}
	// Any other cause must not change the mode, or the other mode's rules would stay behind.
	return kube.ProxyIPTables, checkRule(ctx, "accept")
}

// checkRule has the kernel load what a rule needs, and stores nothing.
func checkRule(ctx context.Context, rule string) error {
	commands := "add table ip berth-check; add chain ip berth-check rules; add rule ip berth-check rules " + rule
	if output, err := (program{path: runtimeDir + "/bin/nft", args: []string{"--check", commands}}).command(ctx).CombinedOutput(); err != nil {
		return fmt.Errorf("the machine's kernel needs nftables: %w: %.200s", err, output)
	}
	return nil
}

// superviseProxy starts kube-proxy again after a flush, since it writes only what has changed and would leave Services dead.
func (a *agent) superviseProxy(ctx context.Context, path string) {
	proxy := program{path: path, args: a.worker.ProxyArgs()}
	if a.worker.ProxyMode == kube.ProxyIPTables {
		proxy.tools = []string{filepath.Join(runtimeDir, iptablesDir)}
	}
	for ctx.Err() == nil {
		running, stop := context.WithCancel(ctx)
		go func() {
			defer stop()
			select {
			case <-ctx.Done():
			case <-a.network.Flushed:
				a.log.Warn("another program flushed the nftables rules; starting kube-proxy again")
			}
		}()
		a.supervise(running, proxy)
	}
}

// proxyHealthy returns nil once kube-proxy has written its rules. Only its metrics tell, since its health checks pass before that too.
func proxyHealthy(ctx context.Context) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+kube.ProxyMetricsAddress+"/metrics", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DisableKeepAlives: true, DisableCompression: true}).RoundTrip(request)
	if err != nil {
		return errNotYet
	}
	defer response.Body.Close()
	if metrics, _ := io.ReadAll(response.Body); !rulesWritten(metrics) {
		return errNotYet
	}
	return nil
}

func rulesWritten(metrics []byte) bool {
	return regexp.MustCompile(`(?m)^kubeproxy_sync_proxy_rules_last_timestamp_seconds\{ip_family="IPv4"\} [1-9]`).Match(metrics)
}
