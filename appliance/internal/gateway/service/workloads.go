//go:build linux

package service

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"

	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/tenant"
)

// maxOfKind is how many objects of each kind one answer looks at.
const maxOfKind = 100

// Workloads returns what runs in a cluster, and where that is reached.
func (s *Service) Workloads(ctx context.Context, caller Caller, in tenant.Named) (tenant.Workloads, error) {
	owner, err := s.asOwner(ctx, caller, in.Name)
	if err != nil {
		return tenant.Workloads{}, err
	}
	found, err := listWorkloads(ctx, owner)
	return found, relay(err)
}

func listWorkloads(ctx context.Context, cluster kubernetes.Interface) (out tenant.Workloads, err error) {
	first := metav1.ListOptions{Limit: maxOfKind}
	jobs, errJobs := cluster.BatchV1().Jobs("").List(ctx, first)
	deployments, errDeployments := cluster.AppsV1().Deployments("").List(ctx, first)
	statefulSets, errStatefulSets := cluster.AppsV1().StatefulSets("").List(ctx, first)
	daemonSets, errDaemonSets := cluster.AppsV1().DaemonSets("").List(ctx, first)
	ingresses, errIngresses := cluster.NetworkingV1().Ingresses("").List(ctx, first)
	services, errServices := cluster.CoreV1().Services("").List(ctx, metav1.ListOptions{Limit: maxOfKind, FieldSelector: "spec.type=LoadBalancer"})
	if err := cmp.Or(errJobs, errDeployments, errStatefulSets, errDaemonSets, errIngresses, errServices); err != nil {
		return out, err
	}
	out.Cut = cmp.Or(jobs.Continue, deployments.Continue, statefulSets.Continue, daemonSets.Continue, ingresses.Continue, services.Continue) != ""
	for _, o := range jobs.Items {
		out.Jobs = append(out.Jobs, tenant.JobSummary{Object: objectOf("Job", o.ObjectMeta), Phase: showJob(&o, nil).Phase})
	}
	add := func(kind string, meta metav1.ObjectMeta, ready, wanted int32) {
		out.Workloads = append(out.Workloads, tenant.Workload{Object: objectOf(kind, meta), Ready: ready, Wanted: wanted})
	}
	for _, o := range deployments.Items {
		add("Deployment", o.ObjectMeta, o.Status.ReadyReplicas, ptr.Deref(o.Spec.Replicas, 1))
	}
	for _, o := range statefulSets.Items {
		add("StatefulSet", o.ObjectMeta, o.Status.ReadyReplicas, ptr.Deref(o.Spec.Replicas, 1))
	}
	for _, o := range daemonSets.Items {
		add("DaemonSet", o.ObjectMeta, o.Status.NumberReady, o.Status.DesiredNumberScheduled)
	}
	for _, o := range ingresses.Items {
		out.Addresses = append(out.Addresses, tenant.Address{Object: objectOf("Ingress", o.ObjectMeta), Hosts: ingressHosts(o), At: ingressAddresses(o)})
	}
	for _, o := range services.Items {
		out.Addresses = append(out.Addresses, tenant.Address{Object: objectOf("Service", o.ObjectMeta), At: serviceAddresses(o)})
	}
	return out, nil
}

func objectOf(kind string, meta metav1.ObjectMeta) tenant.Object {
	return tenant.Object{Kind: kind, Namespace: meta.Namespace, Name: meta.Name, CreatedAt: stamp(meta.CreationTimestamp.Time)}
}

func ingressHosts(o networking.Ingress) (hosts []string) {
	for _, rule := range o.Spec.Rules {
		if rule.Host != "" && !slices.Contains(hosts, rule.Host) {
			hosts = append(hosts, rule.Host)
		}
	}
	return hosts
}

func ingressAddresses(o networking.Ingress) (at []string) {
	for _, served := range o.Status.LoadBalancer.Ingress {
		address := cmp.Or(served.Hostname, served.IP)
		if len(served.Ports) > 0 && served.Ports[0].Port != 443 {
			address += fmt.Sprint(":", served.Ports[0].Port)
		}
		at = append(at, address)
	}
	return at
}

func serviceAddresses(o core.Service) (at []string) {
	for _, served := range o.Status.LoadBalancer.Ingress {
		for _, port := range served.Ports {
			if port.Error == nil {
				at = append(at, fmt.Sprintf("%s/%s", net.JoinHostPort(cmp.Or(served.IP, served.Hostname), fmt.Sprint(port.Port)), port.Protocol))
			}
		}
	}
	return at
}
