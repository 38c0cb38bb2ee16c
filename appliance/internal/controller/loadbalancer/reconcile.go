//go:build linux

package loadbalancer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/sleep"
)

const (
	batchDelay    = 100 * time.Millisecond
	retryInterval = 10 * time.Second
	// resyncInterval is the pause when nothing changes, which is how warnings are repeated.
	resyncInterval = 10 * time.Minute
	// maxServices is how many of a cluster's are looked at.
	maxServices = 256
)

// A reconciler serves one cluster's Services. Only the goroutine of run uses its fields.
type reconciler struct {
	*served
	ports             *Ports
	instance, account string
	client            kubernetes.Interface
	pods              *pods
	log               *slog.Logger

	open map[portKey]*port
	// slices is nil until the cluster has had such a Service.
	slices *informer.Cache[slice]
	// decided is true once the records have been brought in line with the Services.
	decided bool
}

func (r *reconciler) enqueue() { channel.Notify(r.changed) }

func (r *reconciler) run(ctx context.Context) {
	defer r.closeOthers(nil)
	services := informer.Start(ctx, r.client.CoreV1().Services(""), reduceService, r.enqueue)
	reporter := controller.NewReporter(r.client, r.log)
	go reporter.Run(ctx)
	for again := time.After(resyncInterval); sleep.For(ctx, batchDelay); {
		select {
		case <-ctx.Done():
			return
		case <-r.changed:
		case <-again:
		}
		reports, err := r.reconcile(ctx, services)
		if again = time.After(resyncInterval); err == nil {
			reporter.Offer(reports)
		} else if again = time.After(retryInterval); !errors.Is(err, informer.ErrNotSynced) && ctx.Err() == nil {
			r.log.Debug("cannot serve the cluster's LoadBalancers; retrying", "err", err)
		}
	}
}

func (r *reconciler) reconcile(ctx context.Context, from *informer.Cache[service]) (reports []controller.Report, err error) {
	services := from.List(&err)
	if err != nil || len(services)+len(r.open) == 0 && r.decided {
		return nil, err
	}
	slices.SortFunc(services, func(a, b service) int { return cmp.Or(a.created.Compare(b.created), cmp.Compare(a.key(), b.key())) })
	services = services[:min(len(services), maxServices)]
	if r.slices == nil && len(services) > 0 {
		r.slices = informer.Start(ctx, r.client.DiscoveryV1().EndpointSlices(""), reduceSlice, r.enqueue)
	}
	var endpoints []slice
	if r.slices != nil {
		endpoints = r.slices.List(&err)
	}
	if err == nil {
		r.decided = false
		err = r.ports.with(ctx, r.instance, r.account, func(l *ledger) error { return r.openPorts(ctx, l, services) })
	}
	if err != nil {
		return nil, err
	}
	r.decided = true
	for _, s := range services {
		for _, p := range s.ports {
			if open := r.open[keyFor(s, p)]; open != nil {
				open.lead(&target{pods: podsOf(endpoints, s.key(), p.Name), sources: s.sources})
			}
		}
		reports = append(reports, r.report(s))
	}
	return reports, nil
}

func keyFor(s service, p core.ServicePort) portKey {
	return portKey{s.key(), string(p.Protocol), int(p.Port)}
}

// openPorts serves each Service wholly or not at all, the oldest first, and notes why one is not.
func (r *reconciler) openPorts(ctx context.Context, l *ledger, services []service) error {
	var wanted []portKey
	room := l.room(*r.terms.Load())
	for i, s := range services {
		switch {
		case s.refusal != "":
		case slices.ContainsFunc(s.ports, func(p core.ServicePort) bool { return p.Protocol == core.ProtocolSCTP }):
			services[i].refusal = "only TCP and UDP are served"
		case int64(len(wanted)+len(s.ports)) > room:
			services[i].refusal = fmt.Sprintf("the cluster may have %d ports of the appliance: ask its operator for more, or use an Ingress", max(room, 0))
		default:
			for _, p := range s.ports {
				wanted = append(wanted, keyFor(s, p))
			}
		}
	}
	r.closeOthers(wanted)
	if err := l.keep(ctx, func(p records.Port) bool { return slices.Contains(wanted, keyOf(p)) }); err != nil {
		return err
	}
	for _, key := range wanted {
		if r.open[key] != nil {
			continue
		}
		p := newPort(r.pods)
		_, err := l.open(ctx, key, func(number int) error { return p.listen(key.protocol, r.ports.Bind(), number) })
		if err != nil {
			p.close()
			return err
		}
		r.open[key] = p
	}
	return nil
}

func (r *reconciler) closeOthers(wanted []portKey) {
	for key, p := range r.open {
		if !slices.Contains(wanted, key) {
			p.close()
			delete(r.open, key)
		}
	}
}

// report gives a Service the address and the ports that answer.
func (r *reconciler) report(s service) controller.Report {
	report := controller.Report{About: s.ObjectReference}
	var status []core.LoadBalancerIngress
	if s.refusal != "" {
		report.Warnings = []controller.Warning{{Reason: "NotServed", Message: "this LoadBalancer is not served, since " + s.refusal}}
	} else {
		status = []core.LoadBalancerIngress{{IP: r.terms.Load().address.String(), IPMode: new(core.LoadBalancerIPModeProxy)}}
		for _, p := range s.ports {
			number := int32(r.open[keyFor(s, p)].number)
			if status[0].Ports = append(status[0].Ports, core.PortStatus{Port: number, Protocol: p.Protocol}); number != p.Port {
				report.Warnings = append(report.Warnings, controller.Warning{
					Reason: "PortMoved", Message: fmt.Sprintf("the appliance's %s port %d is not free, so this Service answers on %d", p.Protocol, p.Port, number),
				})
			}
		}
	}
	if !equality.Semantic.DeepEqual(status, s.status) {
		text, _ := json.Marshal(status) // nothing in it can fail
		report.WriteStatus = func(ctx context.Context) error {
			patch := fmt.Appendf(nil, `{"status":{"loadBalancer":{"ingress":%s}}}`, text)
			_, err := r.client.CoreV1().Services(s.Namespace).Patch(ctx, s.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
			return err
		}
	}
	return report
}
