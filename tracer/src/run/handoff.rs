pub fn advice(_command: &[String]) -> Option<String> {
    None
}
