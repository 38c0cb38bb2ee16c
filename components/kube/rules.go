//go:build linux

package kube

import (
	"context"
	"errors"
	"fmt"

	admission "k8s.io/api/admissionregistration/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apply "k8s.io/client-go/applyconfigurations/admissionregistration/v1"
)

// A rule is an admission policy on core resources.
type rule struct {
	name      string
	operation admission.OperationType
	resources []string
	// allowed is in CEL, and refusal is what a client is told otherwise.
	allowed, refusal string
}

// A node's host is a stranger. With pods of its own it could join any Service, and with another's name draw the pods meant for that.
func rules() []rule {
	noNode := fmt.Sprintf("!(%q in request.userInfo.groups)", NodesGroup)
	hostname := fmt.Sprintf(".metadata.?labels[?%q].orValue(request.name)", core.LabelHostname)
	return []rule{{
		name: "berth-users-secrets", operation: admission.Create, resources: []string{"secrets"},
		allowed: fmt.Sprintf("request.namespace != %q || request.userInfo.username == %q", usersNamespace, adminName),
		refusal: "only Berth creates Secrets in namespace users: use another namespace",
	}, {
		name: "berth-no-mirror-pods", operation: admission.Create, resources: []string{"pods"},
		allowed: noNode, refusal: "a node may not create pods",
	}, {
		name: "berth-node-names", operation: admission.Update, resources: []string{"nodes", "nodes/status"},
		allowed: fmt.Sprintf("%s || object%s in [request.name, oldObject%[2]s]", noNode, hostname),
		refusal: "a node's hostname label must be its own name",
	}}
}

func (a *Access) enforce(ctx context.Context, r rule, options metav1.ApplyOptions) error {
	covered := apply.NamedRuleWithOperations().WithAPIGroups("").WithAPIVersions("v1").WithResources(r.resources...).WithOperations(r.operation)
	policy := apply.ValidatingAdmissionPolicy(r.name).WithSpec(apply.ValidatingAdmissionPolicySpec().
		WithMatchConstraints(apply.MatchResources().WithResourceRules(covered)).
		WithValidations(apply.Validation().WithExpression(r.allowed).WithMessage(r.refusal).WithReason(metav1.StatusReasonForbidden)))
	binding := apply.ValidatingAdmissionPolicyBinding(r.name).WithSpec(apply.ValidatingAdmissionPolicyBindingSpec().
		WithPolicyName(r.name).WithValidationActions(admission.Deny))
	client, step := a.client.AdmissionregistrationV1(), failed("apply the admission policy "+r.name)
	return errors.Join(
		step(client.ValidatingAdmissionPolicies().Apply(ctx, policy, options)),
		step(client.ValidatingAdmissionPolicyBindings().Apply(ctx, binding, options)))
}
