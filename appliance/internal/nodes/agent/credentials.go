//go:build linux

package agent

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/sleep"
)

// certify gets the node's first certificates, and then renews them at half of their life, after a jump of a clock,
// and after a break of the link: a guest that was saved or paused does not know how much time has passed.
func (a *agent) certify(ctx context.Context, server string) error {
	var from, due time.Time
	var jump time.Duration
	renew := func() error {
		jump = a.state.Load().ClockJump
		lifetime, err := a.renew(ctx, server)
		// Without its monotonic part, the time also comes while a machine is suspended.
		from = time.Now().Round(0)
		due = from.Add(lifetime / 2)
		return err
	}
	if err := a.retry(ctx, "getting its certificates", renew); err != nil {
		return err
	}
	a.goroutines.Go(func() {
		for ; ctx.Err() == nil; sleep.For(ctx, 5*time.Second) {
			stale := a.relinked.Swap(false) || time.Now().After(due) || time.Now().Before(from) || jump != a.state.Load().ClockJump
			if stale && a.retry(ctx, "renewing its certificates", renew) == nil {
				// A connection keeps the certificate that it began with. Clients remember a file for a second.
				sleep.For(ctx, 2*time.Second)
				for conn := range a.own.Range {
					_ = conn.(net.Conn).Close()
				}
			}
		}
	})
	return nil
}

// renew has a new key certified. The kubelet and kube-proxy read the files again by themselves.
func (a *agent) renew(ctx context.Context, server string) (time.Duration, error) {
	key, err := pki.NewKey()
	if err != nil {
		return 0, err
	}
	public, _ := x509.MarshalPKIXPublicKey(&key.PublicKey) // it fails only for an unknown curve
	issued, err := call[wire.Credentials](ctx, a.daemon, wire.LinkTimeout, wire.CredentialsPath, wire.CredentialsRequest{PublicKey: public})
	if err != nil {
		return 0, err
	}
	block, _ := pem.Decode(issued.ServerCA)
	if block == nil {
		return 0, errors.New("the cluster sent no CA certificate")
	}
	kubeconfig, err := pki.Kubeconfig{
		Name: "berth", Server: server, ServerName: "kubernetes", ServerCA: &pki.Pair{Cert: &x509.Certificate{Raw: block.Bytes}},
		ClientFile: a.worker.Path(kube.WorkerClientFile),
	}.Marshal()
	a.link.ShowPass(issued.Pass)
	files := a.worker.Files()
	files[kube.WorkerKubeconfigFile], files[kube.WorkerClientCAFile] = kubeconfig, issued.ClientCA
	files[kube.WorkerClientFile], files[kube.WorkerServerFile] = slices.Concat(issued.Client, pki.KeyPEM(key)), slices.Concat(issued.Server, pki.KeyPEM(key))
	for name, content := range files {
		err = errors.Join(err, writeFile(a.worker.Path(name), content))
	}
	return issued.Lifetime, err
}
