//go:build linux

package metricsapi

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	metrics "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/berth/berth/appliance/api"
)

const (
	// window is how often a kubelet measures, and so how long its answer is good for.
	window      = 10 * time.Second
	askTimeout  = 8 * time.Second
	maxSummary  = 4 << 20
	pageSize    = 100
	runningPods = "status.phase=Running"
)

// kubelets has each node's last summary.
type kubelets struct {
	client  kubernetes.Interface
	mu      sync.Mutex
	samples map[string]*sample
}

type sample struct {
	at time.Time
	// summary waits for the answer. It is empty for a node that gives none.
	summary func() stats.Summary
}

// ask begins to fetch a node's summary, unless a recent one is there or on its way.
func (k *kubelets) ask(node string) (summary func() stats.Summary) {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.samples, func(_ string, s *sample) bool { return time.Since(s.at) > window })
	if k.samples[node] == nil && len(k.samples) >= api.MaxClaims {
		return func() stats.Summary { return stats.Summary{} }
	} else if k.samples[node] == nil {
		k.samples[node] = &sample{at: time.Now(), summary: sync.OnceValue(func() stats.Summary { return k.fetch(node) })}
		go k.samples[node].summary()
	}
	return k.samples[node].summary
}

func (k *kubelets) fetch(node string) (summary stats.Summary) {
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	body, err := k.client.CoreV1().RESTClient().Get().Resource("nodes").Name(node).SubResource("proxy").Suffix("stats/summary").
		Param("only_cpu_and_memory", "true").Stream(ctx)
	if err != nil {
		return summary
	}
	defer body.Close()
	if json.NewDecoder(io.LimitReader(body, maxSummary)).Decode(&summary) != nil {
		return stats.Summary{}
	}
	return summary
}

// usageOf returns nil until a kubelet has measured twice.
func usageOf(cpu *stats.CPUStats, memory *stats.MemoryStats) core.ResourceList {
	if cpu == nil || cpu.UsageNanoCores == nil || memory == nil || memory.WorkingSetBytes == nil {
		return nil
	}
	return core.ResourceList{
		core.ResourceCPU:    *resource.NewScaledQuantity(int64(min(*cpu.UsageNanoCores, math.MaxInt64)), resource.Nano),
		core.ResourceMemory: *resource.NewQuantity(int64(min(*memory.WorkingSetBytes, math.MaxInt64)), resource.BinarySI),
	}
}

// each visits the objects that a request selects, a page at a time.
func each[L runtime.Object](r *http.Request, list func(context.Context, metav1.ListOptions) (L, error), also string, visit func(runtime.Object)) error {
	selectors := []string{r.URL.Query().Get("fieldSelector"), also}
	if name := r.PathValue("name"); name != "" {
		selectors[0] = fields.OneTermEqualSelector("metadata.name", name).String()
	}
	options := metav1.ListOptions{
		LabelSelector: r.URL.Query().Get("labelSelector"), FieldSelector: strings.Join(slices.DeleteFunc(selectors, func(s string) bool { return s == "" }), ","),
	}
	pages := pager.ListPager{PageSize: pageSize, PageFn: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return list(ctx, o) }}
	return pages.EachListItem(r.Context(), options, func(o runtime.Object) error {
		visit(o)
		return nil
	})
}

// A subject is an object whose node has been asked.
type subject struct {
	metav1.ObjectMeta
	summary func() stats.Summary
}

func (s *Server) subjectOf(o metav1.ObjectMeta, node string) subject {
	return subject{metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, UID: o.UID, Labels: o.Labels, CreationTimestamp: metav1.Now()}, s.kubelets.ask(node)}
}

func (s *Server) listNodes(r *http.Request) (*metrics.NodeMetricsList, error) {
	var nodes []subject
	err := each(r, s.client.CoreV1().Nodes().List, "", func(o runtime.Object) {
		nodes = append(nodes, s.subjectOf(o.(*core.Node).ObjectMeta, o.(*core.Node).Name))
	})
	list := &metrics.NodeMetricsList{TypeMeta: typeOf(r, "NodeMetricsList"), Items: []metrics.NodeMetrics{}}
	for _, node := range nodes {
		measured := node.summary().Node
		if usage := usageOf(measured.CPU, measured.Memory); usage != nil {
			list.Items = append(list.Items, metrics.NodeMetrics{
				TypeMeta: typeOf(r, "NodeMetrics"), ObjectMeta: node.ObjectMeta, Timestamp: measured.CPU.Time, Window: metav1.Duration{Duration: window}, Usage: usage,
			})
		}
	}
	return list, err
}

// listPods believes a node only about the pods that are on it.
func (s *Server) listPods(r *http.Request) (*metrics.PodMetricsList, error) {
	var pods []subject
	err := each(r, s.client.CoreV1().Pods(r.PathValue("namespace")).List, runningPods, func(o runtime.Object) {
		pods = append(pods, s.subjectOf(o.(*core.Pod).ObjectMeta, o.(*core.Pod).Spec.NodeName))
	})
	list := &metrics.PodMetricsList{TypeMeta: typeOf(r, "PodMetricsList"), Items: []metrics.PodMetrics{}}
	for _, pod := range pods {
		measured := pod.summary().Pods
		at := slices.IndexFunc(measured, func(p stats.PodStats) bool { return p.PodRef.UID == string(pod.UID) })
		if at < 0 {
			continue
		}
		item := metrics.PodMetrics{TypeMeta: typeOf(r, "PodMetrics"), ObjectMeta: pod.ObjectMeta, Window: metav1.Duration{Duration: window}}
		for _, c := range measured[at].Containers {
			if usage := usageOf(c.CPU, c.Memory); usage != nil {
				item.Timestamp, item.Containers = c.CPU.Time, append(item.Containers, metrics.ContainerMetrics{Name: c.Name, Usage: usage})
			}
		}
		// An autoscaler would take a part of the pod's use for the whole.
		if len(item.Containers) > 0 && len(item.Containers) == len(measured[at].Containers) {
			list.Items = append(list.Items, item)
		}
	}
	return list, err
}
