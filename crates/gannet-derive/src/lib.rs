//! The `Module` derive. This crate is an internal part of `gannet`.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, Fields, LitStr, Result, parse_quote};

/// A type spelled with these words alone holds settings, not state.
const PLAIN: &[&str] = &[
    "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "isize", "u8", "u16", "u32", "u64", "usize", "str",
    "static", "String", "Dtype", "Device", "Option", "Vec",
];

/// Implements `Module` for a struct or enum by visiting its fields under their names.
///
/// Fields of plain types (numbers, `bool`, strings, `Dtype`, `Device`, and options, vectors, arrays and tuples of
/// those) are passed over. Any other field is a `Module` or has one of these attributes:
///
/// - `#[module(skip)]`: it is no part of the module's state.
/// - `#[module(buffer)]`: its `Var`s are saved with the module but never trained.
/// - `#[module(transposed)]`: it is a `Var` of `[in, out]` that PyTorch's files have as `[out, in]`.
/// - `#[module(rename = "name")]`: it goes by another name. An empty one adds nothing to the path, which is also the
///   default for the only field of a tuple struct or variant.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(expand).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let mut visited = Vec::new();
    let arms = match &input.data {
        Data::Struct(data) => vec![arm(quote!(Self), &data.fields, &mut visited)?],
        Data::Enum(data) => (data.variants.iter().map(|variant| (&variant.ident, &variant.fields)))
            .map(|(name, fields)| arm(quote!(Self::#name), fields, &mut visited))
            .collect::<Result<_>>()?,
        Data::Union(_) => return Err(syn::Error::new(input.ident.span(), "a union cannot be a Module")),
    };
    for parameter in input.generics.type_params_mut().filter(|parameter| visited.contains(&parameter.ident.to_string()))
    {
        parameter.bounds.push(parse_quote!(::gannet::nn::Module));
    }
    let name = &input.ident;
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #generics ::gannet::nn::Module for #name #arguments #bounds {
            fn visit(&self, __visitor: &mut ::gannet::nn::Visitor) {
                match *self { #(#arms)* }
            }
        }
    })
}

/// The match arm that visits `fields`. The words in their types are added to `visited`.
fn arm(path: TokenStream, fields: &Fields, visited: &mut Vec<String>) -> Result<TokenStream> {
    let (mut patterns, mut visits) = (Vec::new(), Vec::new());
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let settings = Settings::of(field)?;
        let words = words(field.ty.to_token_stream());
        if settings.skip || words.iter().all(|word| PLAIN.contains(&word.as_str())) {
            continue;
        }
        visited.extend(words);
        let name = settings.name.unwrap_or_else(|| match &field.ident {
            Some(name) => name.unraw().to_string(),
            None if fields.len() == 1 => String::new(),
            None => index.to_string(),
        });
        let binding = quote::format_ident!("__field_{index}", span = field.ty.span());
        let method = settings.method.unwrap_or(quote!(field));
        let visitor = quote!(__visitor);
        patterns.push(quote!(#member: ref #binding));
        visits.push(quote_spanned!(field.ty.span()=> #visitor.#method(#name, #binding);));
    }
    Ok(quote!(#path { #(#patterns,)* .. } => { #(#visits)* }))
}

fn words(tokens: TokenStream) -> Vec<String> {
    let of_token = |token| match token {
        TokenTree::Ident(word) => vec![word.to_string()],
        TokenTree::Group(group) => words(group.stream()),
        _ => Vec::new(),
    };
    tokens.into_iter().flat_map(of_token).collect()
}

#[derive(Default)]
struct Settings {
    skip: bool,
    /// The visitor's method, if not `field`.
    method: Option<TokenStream>,
    name: Option<String>,
}

impl Settings {
    fn of(field: &Field) -> Result<Self> {
        let mut settings = Self::default();
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.get_ident().map(ToString::to_string).as_deref() {
                    Some("skip") => settings.skip = true,
                    Some("buffer" | "transposed") => settings.method = Some(meta.path.to_token_stream()),
                    Some("rename") => settings.name = Some(meta.value()?.parse::<LitStr>()?.value()),
                    _ => return Err(meta.error("expected `skip`, `buffer`, `transposed` or `rename = \"name\"`")),
                }
                Ok(())
            })?;
        }
        Ok(settings)
    }
}
