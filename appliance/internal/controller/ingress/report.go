//go:build linux

package ingress

import (
	"context"
	"encoding/json"
	"fmt"

	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

// reportsOf says what each Ingress is to be told.
func reportsOf(client kubernetes.Interface, outcomes []routes.Outcome) (reports []controller.Report) {
	for _, o := range outcomes {
		in := o.Ingress
		report := controller.Report{
			About: core.ObjectReference{APIVersion: networking.SchemeGroupVersion.String(), Kind: "Ingress", Namespace: in.Namespace, Name: in.Name, UID: in.UID},
		}
		for _, warning := range o.Warnings {
			report.Warnings = append(report.Warnings, controller.Warning(warning))
		}
		if !equality.Semantic.DeepEqual(o.Addresses, in.Status.LoadBalancer.Ingress) {
			report.WriteStatus = func(ctx context.Context) error {
				addresses, _ := json.Marshal(o.Addresses) // nothing in it can fail
				patch := fmt.Appendf(nil, `{"status":{"loadBalancer":{"ingress":%s}}}`, addresses)
				_, err := client.NetworkingV1().Ingresses(in.Namespace).Patch(ctx, in.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
				return err
			}
		}
		reports = append(reports, report)
	}
	return reports
}
